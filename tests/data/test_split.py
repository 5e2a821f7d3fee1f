import errno
import re
import shutil
import subprocess
from collections import Counter

from PIL import Image, ImageOps

from mumu_data import load_challenge
from mumu_data.splitting import writer
from mumu_scoring.split import Category, Record, load_split
from tests.data.helpers import (
    RULES,
    SIZES,
    contents,
    make_source,
    novel,
    objects,
    origins,
    picture,
    public_labels,
    public_text,
    records,
    table,
    verdicts,
    written,
)


def test_sizes_are_exact_and_balanced_over_tasks_and_sources(cut, sources):
    challenge = cut(*sources, *SIZES)
    assert load_challenge(challenge).info.images == {
        "train": 155,
        "validation": 12,
        "public_test": 12,
        "private_test": 18,
        "audit": 9,
    }
    drawn = Counter(row["source"] for row in origins(challenge) if row["split"] in ("private_test", "audit"))
    assert drawn == {"zoo": 9, "rated": 8, "texts": 10}
    stated = {
        name: load_split(challenge / name).info.secret for name in load_challenge(challenge).split_names
    }
    assert [name for name in stated if stated[name]] == ["public_test", "private_test", "audit"]
    assert any(record.source == "few" for record in records(challenge / "train").values())


def test_default_sizes_scale_down_and_given_ones_do_not(cut, sources):
    assert list(load_challenge(cut(*sources)).info.images.values()) == [127, 22, 22, 23, 12]
    scaled = cut(*sources, "--scale", 0.001, "--train", 50, out="scaled")
    assert list(load_challenge(scaled).info.images.values()) == [50, 20, 20, 30, 15]
    assert "only 206 can be held out" in cut(*sources, "--validation", 207, out="large", status=2)


def test_default_sizes_leave_most_of_each_tasks_photos_for_training(
    cut, data, coco_source, shared_data, tmp_path
):
    data("import", "folders", "--images", shared_data / "scene_folders", "--out", tmp_path / "scenes")
    challenge = cut(coco_source, tmp_path / "scenes")
    train = records(challenge / "train").values()
    assert sum(record.objects is not None for record in train) >= 0.6 * 258
    assert sum(record.tags is not None for record in train) >= 0.6 * 480
    for split in ("validation", "public_test", "private_test", "audit"):
        assert {record.source for record in records(challenge / split).values()} == {"coco", "folders"}
    hidden = novel(challenge, "public_test") | novel(challenge, "private_test")
    assert len(hidden) >= 10 and table(challenge / "organizer/caption-mentions.csv")
    assert [name for name in hidden if re.search(rf"\b{name}s?\b", public_labels(challenge))] == []


def test_a_turned_photo_stands_upright_in_every_split(cut, tmp_path):
    source = make_source(tmp_path / "phone", {n: {"captions": ["A view."]} for n in range(30)})
    exif = Image.Exif()
    exif[274] = 6
    for number in range(30):
        picture(number).save(source / f"images/{number}.jpg", exif=exif)
    images = list(cut(source, "--degraded", 0.1).glob("*/images/*"))
    assert len(images) == 30 + 5 * 9
    assert {ImageOps.exif_transpose(Image.open(path)).size for path in images} == {(48, 64)}


def test_a_secret_split_is_a_source_for_tests_alone(cut, sources):
    secret = cut(sources[1], out="last year") / "private_test"
    assert "is a secret split" in cut(secret, sources[0], status=2)
    cut(sources[0], "--private-test-from", secret)


def test_the_key_decides_the_tests_and_the_seed_validation(cut, sources):
    options = *SIZES, "--novel", 0.6, "--degraded", 0.1
    first = cut(*sources, *options, out="a")
    again, other = cut(*sources[::-1], *options, out="b"), cut(*sources, *options, out="c", key="z" * 32)
    assert contents(again) == contents(first)
    assert contents(cut("--recipe", first / "organizer/recipe.json", out="d")) == contents(first)

    def chosen(challenge, split):
        return {row["source_id"] for row in origins(challenge) if row["split"] == split}

    assert chosen(first, "validation") == chosen(other, "validation")
    assert novel(first, "validation") == novel(other, "validation")
    assert chosen(first, "validation") != chosen(cut(*sources, *options, "--seed", 1, out="e"), "validation")
    for split in ("public_test", "private_test"):
        assert chosen(first, split) != chosen(other, split) and novel(first, split) != novel(other, split)
        assert not records(first / split).keys() & records(other / split).keys()
    assert not any(b"k" * 32 in content for content in contents(first).values())


def test_no_hidden_name_or_alias_reaches_participants(cut, tmp_path):
    fixed = [
        *map(Category, ["bear", "teddy bear", "pen", "pen/pencil", "kitchen", "yak"]),
        Category("sofa", ("couch",)),
        Category("wolf"),
    ]
    names = [category.name for category in fixed]
    federated = {
        f"a{n}": {
            "objects": objects(*names[n % 2 :: 2]),
            "absent": names[1 - n % 2 :: 2],
            "partial": names[n % 2 :: 2],
        }
        for n in range(40)
    }
    typed = ["wolves", "red couch", "yak's horn", "teddy bears", "grass"]
    genome = make_source(
        tmp_path / "typed", {f"yak{n}": {"objects": objects(*typed), "absent": []} for n in range(20)}, typed
    )
    written(genome / "import.json", {"free_text": True})
    sizes = "--validation", 0, "--public-test", 12, "--private-test", 12
    challenge = cut(make_source(tmp_path / "fixed", federated, fixed), genome, *sizes, "--novel", 1)
    public, private = novel(challenge, "public_test"), novel(challenge, "private_test")
    assert public | private == {"teddy bear", "yak", "sofa", "wolf"} and not public & private
    assert not re.search("teddy|yak|sofa|couch|wolf|wolves", public_text(challenge))
    assert not list(challenge.glob("*/images/*yak*")) and "grass" in public_text(challenge)
    assert not any(name in (challenge / "public_test/annotations.jsonl").read_text() for name in private)


def test_a_recipe_names_novel_categories_and_drops_captions(cut, tmp_path):
    rows = {
        n: {"objects": objects("fox", "hen", "pen"), "captions": ["Two Foxes.", "A hen."]} for n in range(12)
    }
    make_source(tmp_path / "farm", rows, ["fox", "hen", "pen", "pen/pencil"])
    recipe = "sources: [farm]\nnovel: {share: 0, validation: [hen], private_test: [%s], captions: %s}"
    kept = cut("--recipe", written(tmp_path / "r.yaml", recipe % ("Fox", "report")))
    assert (novel(kept, "validation"), novel(kept, "private_test")) == ({"hen"}, {"fox"})
    assert {o.label for record in records(kept / "train").values() for o in record.objects} == {"pen"}
    mentions = table(kept / "organizer/caption-mentions.csv")
    assert {row["image_id"] for row in mentions} == {*records(kept / "train"), *records(kept / "validation")}
    assert {row["caption"] for row in mentions} == {"Two Foxes."}
    assert "fox" not in public_text(
        cut("--recipe", written(tmp_path / "r.yaml", recipe % ("fox", "drop")), "--overwrite")
    )
    for name, message in (("pen", "alias"), ("hen", "twice"), ("foxx", 'Did you mean "fox"')):
        assert message in cut(
            "--recipe", written(tmp_path / "r.yaml", recipe % (name, "drop")), "--overwrite", status=2
        )


def test_the_organizers_own_images_and_their_public_copies_go_to_the_test(cut, sources, tmp_path):
    rows = {f"own{n}": {"objects": objects("dog", "okapi")} for n in range(3)}
    rows["own0"] |= {"picture": "zoo5", "size": (128, 96)}
    own = make_source(tmp_path / "studio", rows, ["dog", "okapi"])
    challenge = cut(*sources, *SIZES, "--private-test-from", own, "--novel", 0)
    assert {row["split"] for row in origins(challenge) if row["source_id"] in (*rows, "zoo5")} == {
        "private_test"
    }
    assert len(records(challenge / "private_test")) == 18 and novel(challenge, "private_test") == {"okapi"}
    assert not re.search("okapi|studio", public_text(challenge))


def test_two_sources_with_one_set_name_keep_their_own_categories(cut, tmp_path):
    folders = [
        make_source(
            tmp_path / name, {name: {"objects": [], "covers": "coco"}}, [Category(name, sets=("coco",))]
        )
        for name in ("cat", "dog")
    ]
    train = load_split(cut(*folders, "--novel", 0) / "train")
    assert [train.checked_categories(record) == {record.source} for record in train.records()] == [True, True]


def test_lookalikes_stay_together_but_only_sure_copies_share_labels(cut, tmp_path):
    frames = {
        f"{n}-{copy}": {"picture": n, "quality": 90 - copy, "captions": [f"{n}-{copy}"]}
        for n in range(12)
        for copy in range(2)
    }
    rated = {
        f"r{n}": {"picture": n, "quality": 10, "tags": {"quality": ["compression_artifacts"]}}
        for n in range(12)
    }
    dead_links = {f"dead{n}": {"picture": "unavailable", "captions": ["Anything."]} for n in range(11)}
    challenge = cut(
        make_source(tmp_path / "video", frames | dead_links),
        make_source(tmp_path / "rated", rated),
        "--scale",
        0.0003,
    )
    assert len({(re.search(r"\d+", row["source_id"])[0], row["split"]) for row in origins(challenge)}) == 12
    assert len({row["image_id"] for row in origins(challenge)}) == 36
    assert Counter(row["problem"] for row in table(challenge / "organizer/problems.csv")) == {
        "placeholder image, left out": 11
    }


def test_degraded_copies_stay_with_sound_originals_and_cover_every_tag(cut, sources):
    challenge = cut(*sources, *SIZES, "--degraded", 0.2)
    rows = origins(challenge)
    originals = {row["source_id"]: row for row in rows if not row["degradation"]}
    for split in ("train", "validation", "public_test", "private_test"):
        found = records(challenge / split)
        seen = {pair for record in found.values() for pair in verdicts(record).items()}
        assert seen == {(tag, applies) for tag in RULES.tags["quality"] for applies in (True, False)}
        for copy in (row for row in rows if row["degradation"] and row["split"] == split):
            assert found[copy["image_id"]].tags == {"quality": [copy["degradation"]]}
            assert found[originals[copy["source_id"]]["image_id"]].tags == {"quality": ["quality_good"]}


def test_a_photo_that_changed_since_the_import_keeps_its_labels_only_if_it_looks_the_same(
    cut, run_import, tmp_path
):
    make_source(tmp_path, {name: {} for name in "abcde"})
    captions = written(tmp_path / "c.txt", "\n".join(f"{n}.jpg#0\t{n}" for n in "abcde"))
    source = run_import("flickr30k", "--captions", captions)
    shutil.copy(tmp_path / "images/a.jpg", tmp_path / "images/b.jpg")
    (tmp_path / "images/c.jpg").unlink()
    picture("d", (128, 96)).save(tmp_path / "images/d.jpg")
    picture("e").save(tmp_path / "images/e.jpg", quality=70)
    challenge = cut(source)
    assert sorted(record.captions for record in records(challenge / "train").values()) == [["a"], ["e"]]
    assert [
        row["problem"].removesuffix(", left out") for row in table(challenge / "organizer/problems.csv")
    ] == ["another photo than was imported", "missing or broken image", "wrong size"]


def test_the_card_names_labels_that_cannot_be_scored(cut, tmp_path):
    partly = Record("a", "a", 1, 1)
    partly.set_tags({("event", "wedding"): True}, RULES)
    rows = {
        n: {"objects": objects("<b>|"), "tags": partly.tags, "unchecked_tags": partly.unchecked_tags}
        for n in range(8)
    }
    card = (
        cut(make_source(tmp_path / "s", rows, ["<b>|", "gnu"]), "--validation", 3, "--novel", 0)
        / "DATA_CARD.md"
    ).read_text()
    for line in (
        "with few: event:wedding (3).",
        "are not scored: event:wedding.",
        "without objects: gnu.",
        r"few: \<b\>\| (3).",
    ):
        assert line in card


def test_a_stopped_run_leaves_the_earlier_challenge_whole(cut, sources, tmp_path, monkeypatch):
    before = contents(cut(*sources, *SIZES))
    assert "--overwrite" in cut(*sources, status=2)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "write_anonymous", stop)
    cut(*sources, "--overwrite", status=130)
    assert contents(tmp_path / "challenge") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["challenge", "key"]


def test_keys_are_made_private_and_weak_or_misplaced_ones_refused(data, cut, sources, tmp_path):
    data("split", sources[2], "--out", tmp_path / "new")
    assert (tmp_path / "new.key").stat().st_mode & 0o777 == 0o600
    assert "could be guessed" in cut(sources[2], key="mumu2026", status=2)
    assert "could ship" in data(
        "split", sources[2], "--out", tmp_path / "x", "--key", tmp_path / "x/key", status=2
    )
    assert "named twice" in cut(sources[2], sources[2], status=2)
    assert "did you mean `sizes`" in cut("--recipe", written(tmp_path / "r.yaml", "size: {}"), status=2)


def test_the_audit_set_is_a_secret_part_of_the_private_tests_draw(cut, sources):
    challenge = cut(*sources, *SIZES, "--audit", 9, "--novel", 0.6)
    assert list(load_challenge(challenge).info.images.values()) == [155, 12, 12, 18, 9]
    larger = cut(*sources, *SIZES[:4], "--private-test", 27, "--audit", 0, out="larger")

    def drawn(folder, *splits):
        return {row["source_id"] for row in origins(folder) if row["split"] in splits}

    assert drawn(challenge, "private_test", "audit") == drawn(larger, "private_test")
    assert load_split(challenge / "audit").categories == load_split(challenge / "private_test").categories
    assert all(path.stat().st_nlink == 1 for path in challenge.glob("audit/images/*"))


def test_the_audit_set_comes_from_own_photos_where_the_private_test_does(cut, sources, tmp_path):
    own = make_source(tmp_path / "studio", {f"own{n}": {"captions": ["Ours."]} for n in range(10)})
    challenge = cut(*sources, *SIZES[:4], "--private-test-from", own, "--private-test", 6, "--audit", 4)
    kept = Counter(row["split"] for row in origins(challenge) if row["source"] == "studio")
    assert kept == {"private_test": 6, "audit": 4} and len(records(challenge / "private_test")) == 6


def test_the_default_audit_set_brings_no_public_photo_into_a_test_of_own_photos(cut, sources):
    challenge = cut(sources[0], "--private-test-from", sources[2], "--private-test", 6)
    secret = [row for row in origins(challenge) if row["split"] in ("private_test", "audit")]
    assert Counter((row["split"], row["source"]) for row in secret) == {
        ("private_test", "few"): 4,
        ("audit", "few"): 2,
    }


def test_a_given_validation_set_is_topped_up_only_on_request(cut, sources):
    options = *sources[:2], "--validation-from", sources[2], "--public-test", 0, "--private-test", 0
    assert list(load_challenge(cut(*options)).info.images.values()) == [160, 6, 0, 0]
    assert load_challenge(cut(*options, "--validation", 20, out="more")).info.images["validation"] == 20


def test_a_split_that_leaves_a_task_without_training_labels_is_refused(cut, sources, tmp_path):
    assert "no training labels for captioning" in cut(sources[0], sources[2], "--validation", 102, status=2)
    assert not (tmp_path / "challenge").exists()


def test_a_users_file_in_a_challenge_is_never_lost(cut, sources):
    challenge = cut(sources[2])
    for inventory in ("kept", "as the first release wrote it"):
        written(challenge / "train/images/mine.jpg", "A photo.")
        assert "train/images/mine.jpg" in cut(sources[2], "--overwrite", status=2), inventory
        (challenge / "train/images/mine.jpg").unlink()
        cut(sources[2], "--overwrite")
        (challenge / ".mumu-output.json").unlink()


def test_the_bundles_record_stays_with_its_cut(cut, data, sources):
    record = cut(sources[1]) / "competition.json"
    assert "competition.json" in (written(record, {"mine": 1}) and cut(sources[1], "--overwrite", status=2))
    written(record, {"format_version": 1, "settings": {}, "rules": {}})
    data("correct", cut(sources[1], "--overwrite"))
    assert record.exists()
    cut(sources[1], "--overwrite", "--seed", 1)
    assert not record.exists()


def test_a_key_is_written_whole_and_an_empty_one_blocks_nothing(data, sources, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        assert "No space left" in data("split", sources[2], "--out", tmp_path / "new", status=2)
    assert not list(tmp_path.iterdir())
    (tmp_path / "new.key").touch()
    data("split", sources[2], "--out", tmp_path / "new")
    assert len((tmp_path / "new.key").read_text()) > 64


def test_git_stages_no_secret(data, sources, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    own = shutil.copytree(sources[2], tmp_path / "our [own] photos")
    data("split", sources[1], "--private-test-from", own, "--out", tmp_path / "work/challenge")
    shutil.copytree(tmp_path / "work/challenge/private_test", tmp_path / "moved")
    written(tmp_path / "work/notes.txt", "Mine.")
    staged = subprocess.run(["git", "add", "-A", "-n"], cwd=tmp_path, capture_output=True, text=True)
    assert staged.stdout.splitlines() == ["add 'work/notes.txt'"]
