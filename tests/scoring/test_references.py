"""What a reference keeps secret, which rules it keeps, and which tags and words it scores."""

import json

import pytest

from mumu_scoring import MumuError, load_reference, load_rules, prepare_reference, score_submission
from mumu_scoring.metrics.bootstrap import resample_scores
from mumu_scoring.report.files import summary
from mumu_scoring.rules import rules_with
from mumu_scoring.split import SplitInfo, load_split, tags_without_negatives, write_split_files
from tests.scoring.samples import box, document, make_reference, prediction, record, write_json, write_split

RECORDS = [
    record("a", tags={"quality": ["blur"], "event": ["wedding"]}, objects=[box("dog", 0, 0, 9, 9)]),
    record("b", tags={"quality": []}),
]
OTHER_RULES = rules_with({"efficiency": {"preset": "memory"}})


def score(folder, reference, predictions, **options):
    return score_submission(write_json(folder / "p.json", document(predictions)), reference, **options)


@pytest.mark.parametrize(
    ("name", "info", "secret"),
    [
        ("private_test", {"format_version": 1}, True),
        ("public_test", None, True),
        ("audit", {"format_version": 1}, True),
        ("validation", {"format_version": 1}, False),
        ("renamed", {"secret": True}, True),
        ("audit", {"secret": False}, False),
    ],
)
def test_a_secret_split_gives_a_hidden_reference(tmp_path, name, info, secret):
    split = write_split(tmp_path / name, records=RECORDS)
    if info:
        write_json(split / "split.json", info)
    (tmp_path / "link").symlink_to(split)
    assert prepare_reference(split, tmp_path / "ref").hidden == secret
    assert load_split(tmp_path / "link").secret == secret


def test_a_secret_split_is_in_a_format_that_older_releases_refuse(tmp_path):
    write_split_files(tmp_path, [], [], SplitInfo(format_version=1, secret=True))
    assert json.loads((tmp_path / "split.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("damaged", [False, True])
def test_preparing_again_keeps_the_secrecy_and_the_rules(tmp_path, damaged):
    first = make_reference(tmp_path, records=RECORDS, rules=OTHER_RULES, hidden=True)
    if damaged:
        (first.folder / "image_ids.json").write_text("[")
    again = prepare_reference(tmp_path / "split", first.folder)
    assert (again.hidden, again.rules) == (True, OTHER_RULES)
    changed = prepare_reference(tmp_path / "split", first.folder, rules=load_rules())
    assert (changed.hidden, changed.rules) == (True, load_rules())


@pytest.mark.parametrize("manifest", ["{", "[]", "{}"])
def test_a_reference_whose_settings_are_lost_is_not_replaced_by_a_public_one(tmp_path, manifest):
    folder = make_reference(tmp_path, records=RECORDS, hidden=True).folder
    (folder / "reference.json").write_text(manifest)
    with pytest.raises(MumuError, match="cannot be kept"):
        prepare_reference(tmp_path / "split", folder)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_tag_without_a_checked_negative_is_not_scored(tmp_path, hidden):
    reference = make_reference(tmp_path, records=RECORDS, hidden=hidden)
    always = [prediction(name, event=["wedding"]) for name in "ab"]
    result = score(tmp_path, reference, always)
    assert (
        result.scores["tagging"]
        == score(tmp_path, reference, always, engine="reference").scores["tagging"]
        == 0
    )
    assert not (resample_scores([result], reference, resamples=20)[0]["tagging"] > 0).any()
    assert "1 of 63 tags" in summary(result) and "are not scored" in summary(result)
    assert ("wedding" in summary(result)) != hidden
    records = load_split(tmp_path / "split").records()
    assert tags_without_negatives(records, reference.rules) == [("event", "wedding")]


def test_a_lone_folder_of_one_tag_gives_no_a(tmp_path):
    reference = make_reference(tmp_path, records=[record("a", tags={"event": ["wedding"]})])
    assert "tagging" not in score(tmp_path, reference, [prediction("a", event=["wedding"])]).scores
    assert "checked negative" in reference.gaps[0]


def test_an_older_reference_keeps_its_scores_until_it_is_prepared_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mumu_scoring.reference.preparing.REFERENCE_FORMAT", 1)
        folder = make_reference(tmp_path, records=RECORDS).folder
    always = [prediction(name, event=["wedding"]) for name in "ab"]
    result = score(tmp_path, load_reference(folder), always)
    assert result.scores["tagging"] == 50 and "free points" in result.notes[0]
    assert score(tmp_path, prepare_reference(tmp_path / "split", folder), always).scores["tagging"] == 0


@pytest.mark.parametrize(("label", "points"), [("bats", 0), ("bat", 0), ("flying_fox", 100)])
def test_a_word_that_two_categories_share_matches_neither(tmp_path, label, points):
    categories = [
        {"name": "bat (animal)", "synonyms": ["bats", "flying fox"]},
        {"name": "bat (club)", "synonyms": ["Bats"]},
    ]
    reference = make_reference(tmp_path, categories, [record("a", objects=[box("bat (animal)", 0, 0, 9, 9)])])
    result = score(tmp_path, reference, [prediction("a", [box(label, 0, 0, 9, 9, score=1)])])
    assert result.scores["detection"] == points


def test_the_command_hides_a_private_test_and_keeps_the_rules(tmp_path, command):
    split, out = write_split(tmp_path / "private_test", records=RECORDS), tmp_path / "ref"
    (tmp_path / "rules.yaml").write_text("efficiency: {preset: memory}")
    command("prepare", split, "--out", out, "--rules", tmp_path / "rules.yaml")
    printed = command("prepare", split, "--out", out)
    assert "hidden reference" in printed.out and "(1 of them) are not scored" in printed.err
    assert load_reference(out).rules == OTHER_RULES
