import json
import shutil

import pytest

from mumu_scoring import MumuError, load_reference, load_rules, prepare_reference
from mumu_scoring.common.atomic import atomic_file, scratch_folder
from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.images import find_images
from mumu_scoring.reference import preparing
from mumu_scoring.rules import rules_with
from tests.scoring.samples import (
    CATEGORIES,
    CIDER_ONLY,
    SKIP,
    box,
    make_reference,
    record,
    write_folder,
    write_split,
)

LABELS = [record("a", objects=[box("dog", 0, 0, 5, 5)], tags={"scene": ["park"]}), record("é")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "rules.yaml"
    path.write_bytes("# règles\r\nefficiency:\r\n  preset: memory\r\n  beta: 1e-3\r\n".encode(encoding))
    coefficients = load_rules(path).efficiency.coefficients
    assert (coefficients.alpha, coefficients.beta, coefficients.gamma) == (0.03125, 0.001, 0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("efficency: {preset: memory}", "did you mean `efficiency`"),
        ("efficiency: {alpah: 1}", "did you mean `alpha`"),
        ("efficiency: {preset: memroy}", "compute, memory"),
        ("efficiency: {alpha: .nan}", "efficiency.alpha"),
        ("efficiency: {alpha: 0,5}", "line 1.*comma in 0,5"),
        ("weights: {tagging: 0.5}", "add up to 1.2"),
        ("tags: {scenes: [park]}", "namespaces"),
        ("limits: {}\nlimits: {}", "line 2.*repeated"),
        ("limits:\n\tparameters_m: 1", "line 2"),
        ("captioning: {clip: {library: clip}}", "choose from open_clip, transformers"),
        ("- a", "keys and values"),
    ],
)
def test_bad_rules_name_their_cause(tmp_path, text, words):
    (tmp_path / "rules.yaml").write_text(text)
    with pytest.raises(MumuError, match=words):
        load_rules(tmp_path / "rules.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_split_as_people_save_it_gives_the_same_reference(tmp_path, encoding):
    clean = make_reference(tmp_path / "clean", records=LABELS)
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in reversed(LABELS))
    lines = lines.replace("640", "640.0")
    files = {
        "annotations.jsonl": lines.encode(encoding),
        "categories.json": json.dumps(CATEGORIES).encode(encoding),
    }
    assert (
        prepare_reference(write_folder(tmp_path / "s", files), tmp_path / "r", skip=SKIP).digest
        == clean.digest
    )


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (record("a"), "repeated"),
        (record("b", objects=[box("dgo", 0, 0, 1, 1)]), 'Did you mean "dog"'),
        (record("b", objects=[box("dog", 5, 5, 1, 1)]), "width, height"),
        (record("b", objects=[], covers="coco"), "no category lists"),
        (record("b", absent=["dog"]), "need objects"),
        (record("b", tags={"scene": ["Park"]}), 'Did you mean "park"'),
        (record("b", tags={"scenes": []}), "no tag namespace"),
        (record("b", caption=["x"]), "did you mean `captions`"),
        (record("b", captions=[" "]), "empty"),
        (record(5), "Expected `str`"),
    ],
)
def test_a_bad_split_names_its_line(tmp_path, bad, words):
    with pytest.raises(MumuError, match=f"line 3.*{words}"):
        make_reference(tmp_path, records=[*LABELS, bad])
    assert not (tmp_path / "ref").exists()


def test_a_key_repeated_in_a_split_is_an_error(tmp_path):
    split = write_split(tmp_path / "split", records=LABELS)
    path = split / "annotations.jsonl"
    path.write_text(path.read_text().replace('"tags"', '"objects": [], "tags"'))
    with pytest.raises(MumuError, match=r'line 1.*duplicate key "objects"'):
        prepare_reference(split, tmp_path / "ref", skip=SKIP)


def test_every_file_of_a_reference_is_checked(tmp_path, reference):
    for name in (path.relative_to(reference.folder) for path in reference.folder.rglob("[!.]*.*")):
        copy = shutil.copytree(reference.folder, tmp_path / name.name)
        (copy / name).write_bytes((copy / name).read_bytes()[:-2])
        with pytest.raises(OrganizerError, match=name.name):
            load_reference(copy)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format_version": 2', '"format_version": 3', "Upgrade MUMU"),
        ('"hidden": true', '"hidden": false', "changed"),
    ],
)
def test_an_edited_or_newer_reference_is_refused(tmp_path, hidden_reference, old, new, words):
    manifest = shutil.copytree(hidden_reference.folder, tmp_path / "ref") / "reference.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(OrganizerError, match=words):
        load_reference(manifest.parent)


def test_prepare_resumes_and_leaves_nothing_half_written(tmp_path, monkeypatch, reference):
    split, folders = write_split(tmp_path / "split"), []
    prepare_captions = preparing.prepare_captions

    def stop_once(images, folder, *arguments, **options):
        folders.append(folder)
        if len(folders) == 1:
            raise KeyboardInterrupt
        prepare_captions(images, folder, *arguments, **options)

    monkeypatch.setattr(preparing, "prepare_captions", stop_once)
    with pytest.raises(KeyboardInterrupt):
        prepare_reference(split, tmp_path / "ref", rules=reference.rules, skip=SKIP)
    assert not (tmp_path / "ref").exists()
    for _ in range(2):
        assert (
            prepare_reference(split, tmp_path / "ref", rules=reference.rules, skip=SKIP).digest
            == reference.digest
        )
    assert folders == [folders[0]] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ref", "split"]


def test_one_captioned_image_warns(tmp_path, java, caplog):
    make_reference(tmp_path, records=[record("a", captions=["A dog."])])
    assert "it is then 0" in caplog.text


def test_outputs_never_replace_other_files(tmp_path):
    split = write_split(tmp_path / "split", records=LABELS)
    with pytest.raises(MumuError, match="is an input"):
        prepare_reference(split, split, skip=SKIP)
    before = (split / "categories.json").read_text()
    with pytest.raises(KeyboardInterrupt), atomic_file(split / "categories.json") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), scratch_folder(split / "new"):
        raise KeyboardInterrupt
    assert (split / "categories.json").read_text() == before
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "annotations.jsonl",
        "categories.json",
        "split",
    ]


def test_finding_images(tmp_path):
    write_folder(
        tmp_path, dict.fromkeys(["b.JPG", "deep/a.1.png", "._b.JPG", "__MACOSX/c.jpg", "notes.txt"], b"")
    )
    assert list(find_images(tmp_path)) == ["a.1", "b"]
    (tmp_path / "b.png").touch()
    with pytest.raises(MumuError, match='both have the id "b"'):
        find_images(tmp_path)


def test_a_metric_of_weight_zero_needs_no_engine(tmp_path, java):
    reference = prepare_reference(
        write_split(tmp_path / "split"), tmp_path / "ref", rules=rules_with(CIDER_ONLY)
    )
    assert reference.skipped == SKIP and reference.gives_final
