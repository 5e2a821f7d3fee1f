import json

from mumu_scoring import load_rules, read_submission, validate_submission
from mumu_scoring.submission.autofix import fix_submission
from tests.scoring.samples import (
    box,
    document,
    good_document,
    package_files,
    prediction,
    write_json,
    write_zip,
)


def test_fix_lists_its_changes_and_keeps_the_original(tmp_path, command):
    boxes = [box("Dog" if number == 300 else "dog", 0, 0, 9, 9, score=number / 300) for number in range(301)]
    caption = "A dog sits on the grass.\n" + "It is very brown " * 9
    first = prediction(7, boxes, caption, quality=["Blur", "blur"], scene=["wedding"])
    content = document([first, prediction("b2.jpg"), prediction("b2.jpg")])
    original = write_zip(
        tmp_path / "s.zip", {f"team/{name}": data for name, data in package_files(content).items()}
    )
    before = original.read_bytes()
    (tmp_path / "images").mkdir()
    for name in ("007.jpg", "b2.png"):
        (tmp_path / "images" / name).touch()

    done = command(
        "validate", original, "--images", tmp_path / "images", "--fix", "--out", tmp_path / "fixed.zip"
    )

    assert original.read_bytes() == before
    fixed, other = read_submission(tmp_path / "fixed.zip").predictions()
    assert (fixed.image_id, other.image_id, fixed.caption) == ("007", "b2", "A dog sits on the grass.")
    assert (fixed.tags.quality, fixed.tags.scene, fixed.tags.event) == (["blur"], [], ["wedding"])
    assert [detection.score for detection in fixed.detections] == [number / 300 for number in range(1, 301)]
    assert "with 11 changes" in done.out
    assert "kept the 300 highest-scoring of 301" in done.out


def test_any_text_prints_on_any_terminal(tmp_path, mumu):
    path = write_json(tmp_path / "p.json", document([prediction("a", caption="一只狗")]))
    assert "\\u72d7" in mumu("validate", path, status=1, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_fix_decides_nothing(tmp_path):
    content = document(
        [prediction("a", [box("dog", 9, 9, 1, 1, score=2)]), prediction("a", caption="Another.")]
    )
    text = json.dumps(content).replace('"caption": "Another."', '"caption": "One.", "caption": "Two."')
    path = write_json(tmp_path / "p.json", text.encode())
    assert fix_submission(path, tmp_path / "out.json", load_rules()) == []
    faults = validate_submission(tmp_path / "out.json").faults
    assert {fault.kind for fault in faults} == {"repeated_key", "repeated_id", "score_range", "box_order"}


def test_fix_never_writes_over_its_input_or_guesses_at_broken_json(tmp_path, command):
    path = write_json(tmp_path / "p.json", json.dumps(good_document()).replace("0.9", "NaN").encode())
    assert "original stays" in command("validate", path, "--fix", "--out", path, status=2).err
    done = command("validate", path, "--fix", "--out", tmp_path / "out.json", "--json", status=1)
    assert json.loads(done.out)["faults"][0]["kind"] == "nan_or_infinity"
    assert list(tmp_path.iterdir()) == [path]
