"""The organizer's guide, from the closed phase to the published page, through the commands."""

import dataclasses
import re
import shlex
import sys

import pytest
from msgspec.structs import replace

from mumu import cli
from mumu.bundle.leaks import words_of
from mumu.finals import checks
from mumu.ranking.results import read_ranking
from mumu.reproduce import running
from mumu_ingestion.sandbox import describe_interpreter
from mumu_scoring import MumuError
from mumu_scoring.split import load_split, write_split_files
from tests.finals.teams import SCENES, THINGS, Phase, fine_tuning, write_source
from tests.ranking.helpers import codes, holders

pytestmark = pytest.mark.slow

RULES = """
weights: {tagging: 0.5, detection: 0.5, captioning: 0}
efficiency: {beta: 10}
"""
SETTINGS = """
title: Harbour Challenge
contact_email: jury@harbour.test
docker_image: harbour/worker:1
training_data_url: https://harbour.test/train.zip
phases:
  validation: {start: 2026-01-01, end: 2026-01-31}
  public_test: {start: 2026-02-01, end: 2026-02-28}
  private_test: {start: 2026-07-01, end: 2026-07-20, images_url: "https://harbour.test/final.zip"}
"""


def run(command):
    cli.run(shlex.split(command))


@pytest.fixture
def start_phase(tmp_path, monkeypatch):
    def start(test_images, more=""):
        monkeypatch.chdir(tmp_path)
        write_source(tmp_path / "source", 2 * test_images + 20)
        recipe, key = "novel: {share: 0, private_test: [boat]}", "5e" * 32
        files = {"rules.yaml": RULES, "settings.yaml": SETTINGS, "recipe.yaml": recipe, "challenge.key": key}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        sizes = f"--validation 8 --public-test 8 --private-test {test_images}"
        run(f"data split source {sizes} --recipe recipe.yaml --key challenge.key --out challenge {more}")
        run("bundle --challenge challenge --rules rules.yaml --settings settings.yaml")
        return Phase(tmp_path)

    return start


@pytest.fixture
def finals(tmp_path, monkeypatch):
    """finals() gives the ranking, and the verdict folders for which a model ran."""
    real, folders = running.rerun, []

    def rerun(workspace, plan, out, *more):
        folders.append(re.sub("-[0-9a-f]{12}", "", out.parent.name))
        return real(workspace, dataclasses.replace(plan, seed=1), out, *more)

    def call(options=""):
        folders.clear()
        run(f"finals pulled --challenge challenge --out finals {options}")
        return read_ranking(tmp_path / "finals"), sorted(folders)

    monkeypatch.setattr(running, "rerun", rerun)
    # Installing the same wheels for each run would take most of the time.
    monkeypatch.setattr(running, "build_environment", lambda *_: (describe_interpreter(sys.executable), []))
    return call


def fill_in(path, marker, **values):
    """Type into the last blank entry whose text has `marker`."""
    entries = path.read_text().split("\n\n")
    number = max(n for n, entry in enumerate(entries) if marker in entry and 'decision: ""' in entry)
    for key, value in {"reason": "The jury looked.", "date": "2026-08-20", **values}.items():
        entries[number] = entries[number].replace(f'{key}: ""', f"{key}: {value}")
    path.write_text("\n\n".join(entries))


def test_ten_teams_end_with_the_right_prizes(tmp_path, start_phase, finals, bubblewrap, open_page, capsys):
    phase, jury = start_phase(80), tmp_path / "finals/jury.yaml"
    phase.upload_ten_teams()
    ranking, ran = finals()
    assert "Fill in finals/jury.yaml" in capsys.readouterr().err
    assert all(honour.provisional for honour in ranking.honours)
    assert holders(ranking)["Best Efficiency"] == "Table?"
    order = [row.team for row in ranking.ranking]
    assert order[0] == "Fitted" and order.index("Copier") < order.index("Gold")
    assert [left.team for left in ranking.left_out] == ["Early", "Pasted", "Late"]
    questions = {team: codes(ranking, number) for team, number in phase.ids.items()}
    assert questions["Silver"] == questions["Bronze"] == []
    assert questions["Gold"] == questions["Copier"] == ["same_weights", "same_predictions"]
    assert "audit_drop" in questions["Fitted"] and "weights_unaccounted" in questions["Table"]
    assert not {phase.ids[team] for team in ("Early", "Late")} & set(ran)
    with pytest.raises(MumuError, match="still provisional"):
        run("publish finals")

    reasons = {
        "Fitted": "Its scores collapse on fresh images.",
        "Copier": "Its weights are another team's.",
        "Table": "Most of its model is hidden from the count.",
    }
    for team, reason in reasons.items():
        fill_in(jury, f'team: "{team}"', decision="disqualify", reason=reason)
    gold = next(row.sha256[:12] for row in ranking.ranking if row.team == "Gold")
    fill_in(jury, 'award: "Best Unified', decision="award", team="Gold", upload=gold)
    typed = jury.read_text()
    before, ran = finals()
    winners = ["Gold", "Silver", "Bronze", "Bronze", "Gold", "Silver"]
    assert (list(holders(before).values()), ran, jury.read_text()) == (winners, [], typed)
    assert finals() == (before, [])

    run("publish finals")
    site = tmp_path / "outputs/results/public"
    for width in (1280, 390):
        text = open_page(site / "index.html", width).inner_text("main")
    assert all(words in text for words in ("Harbour Challenge: final", "Gold Institute", *reasons.values()))
    public, test = (
        {word for path in site.iterdir() for word in words_of(path.read_text())},
        load_split(phase.test),
    )
    assert any(category.novel for category in test.categories)
    accounts = (f"user{number}" for number in phase.ids.values())
    assert public.isdisjoint({*THINGS, *SCENES, *accounts, *(record.image_id for record in test.records())})
    assert len(list(site.with_name("teams").glob("*.html"))) == 10

    # Some photos have the wrong scene.
    source = load_split(tmp_path / "source")
    records = list(source.records())
    wrong = [record for record in records if list(record.tags["scene"]) == ["office"]][:6]
    records = [
        replace(record, tags={"scene": ["beach"]}) if record in wrong else record for record in records
    ]
    write_split_files(source.folder, source.categories, records)
    run("data correct challenge")
    ranking, ran = finals()
    assert ran == [] and "label is corrected" in str(ranking.changes)
    assert ranking.ranking[0].scores["tagging"] != before.ranking[0].scores["tagging"]
    assert "decision_outdated" in codes(ranking, phase.ids["Fitted"])
    fill_in(jury, 'team: "Fitted"', decision="disqualify", date="2026-08-29")
    assert list(holders(finals()[0]).values()) == winners


def test_an_interruption_an_appeal_and_a_waiver(tmp_path, start_phase, finals, monkeypatch):
    start_phase(12, "--audit 0").upload("Slow", fine_tuning(1, 0.3))
    jury, anywhere = tmp_path / "finals/jury.yaml", "--no-sandbox"
    ranking, ran = finals(f"{anywhere} --load-timeout 0.01")
    assert (ran, codes(ranking, "1")[:2]) == (["1"], ["load_failed", "not_rerun"])
    fill_in(jury, "load_failed", decision="settle")
    ranking, ran = finals(anywhere)
    assert (ran, codes(ranking, "1")) == ([], ["not_rerun", "not_audited"])

    def interrupt(*arguments):
        raise MumuError("The power failed.")

    with monkeypatch.context() as patch, pytest.raises(MumuError, match="power"):
        patch.setattr(checks, "reproduce_submission", interrupt)
        finals(f"{anywhere} --appeal 1")
    with pytest.raises(MumuError, match="did not finish"):
        run("publish finals --draft")
    ranking, ran = finals(f"{anywhere} --appeal 1")
    assert ran == ["1-appeal"] and "several_reruns" in codes(ranking, "1")
    fill_in(jury, "several_reruns", decision="choose", rerun=ranking.uploads[0].reruns[1].name)
    fill_in(jury, "not_audited", decision="settle", reason="No audit set was kept.")
    fill_in(jury, 'award: "Best Unified', decision="withhold")
    with pytest.raises(MumuError, match="decisions that this ranking lacks"):
        run("publish finals --draft")
    assert finals(f"{anywhere} --appeal 1")[1] == []
    run("publish finals")
    page = (tmp_path / "outputs/results/public/index.html").read_text()
    assert "The jury waived the audit: No audit set was kept." in page and "Waived the audit for" in page
