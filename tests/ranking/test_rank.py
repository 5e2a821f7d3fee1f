import errno
import shutil
from datetime import UTC, datetime

import pytest
import yaml

from mumu import cli
from mumu.bundle.settings import load_settings
from mumu.codabench.records import PlatformRecord, write_pull_time, write_record
from mumu.ranking import score_cache
from mumu.ranking.order import ORDER
from mumu.ranking.rank import RankingOptions, rank_submissions
from mumu_scoring import MumuError, SubmissionError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.reproduction.verdict import (
    Basis,
    Coverage,
    Figures,
    ScoreChange,
    fail,
    read_verdict,
    review,
    write_verdict,
)
from mumu_scoring.rules import rules_with
from tests.ranking.helpers import HOSTILE, IMAGES, TEAMS, codes, decide, holders, park_records, teams
from tests.scoring.samples import box, document, make_reference, prediction, write_json


def test_the_order_is_the_leaderboards():
    columns = yaml.safe_load(project_file("competition.yaml").read_text())["leaderboards"][0]["columns"]
    assert [(column["key"], column["sorting"]) for column in columns][: len(ORDER)] == [
        one[:2] for one in ORDER
    ]


def test_tie_breaks(upload, rank):
    # A million parameters cost as much as a tenth of a GFLOP.
    upload("1", range(30), "late", day=2)
    upload("2", range(30), "early")
    upload("3", range(30), "fewer parameters", parameters_m=0.0005, gflops_224=18.50005)
    upload("4", range(30), "less memory", peak_memory_gb=4.1)
    upload("5", range(31), "higher score", peak_memory_gb=8)
    ranking = rank()
    assert teams(ranking) == ["higher score", "less memory", "fewer parameters", "early", "late"]
    assert "all three tie-breaks" in ranking.ranking[-1].flags[0]
    tie_breaks = [row.lead.tie_break for row in ranking.ranking[:-1]]
    assert tie_breaks == [None, "lower peak memory", "fewer parameters", "the earlier upload"]
    assert ranking.ranking[0].rank_by_preset == {"memory": 5}


def test_a_lead_is_told_from_noise_by_pairing(upload, rank):
    upload("a", range(50))
    upload("b", range(42))
    upload("c", range(19, 60))
    ranking = rank()
    first, second, _ = ranking.ranking
    assert first.intervals["final"][0] < second.intervals["final"][1], "unpaired intervals overlap"
    assert (first.lead.within_noise, second.lead.within_noise) == (False, True)
    assert 'lead over "c" is within noise' in ranking.prizes[1].remarks[-1]
    assert rank() == ranking != rank(seed=1)


def test_a_lead_that_rests_on_one_rare_object_is_noise(tmp_path, reference):
    names = {image: "quokka" if image == "00" else "dog" for image in IMAGES}
    records = park_records(lambda image: {"objects": [box(names[image], 0, 0, 9, 9)]})
    rare = make_reference(tmp_path, [{"name": "dog"}, {"name": "quokka"}], records, rules=reference.rules)
    files = []
    for team, labels in (("lucky", names), ("plain", dict.fromkeys(IMAGES, "dog"))):
        rows = [prediction(i, [box(labels[i], 0, 0, 9, 9, score=int(i) / 99)]) for i in IMAGES]
        files.append(write_json(tmp_path / f"{team}.json", document(rows)))
    lead = rank_submissions(files, rare, RankingOptions(cache=tmp_path / "cache")).ranking[0].lead
    assert lead.points > 10 and lead.within_noise and lead.interval[0] == 0
    assert lead.share_ahead == pytest.approx(1 - (59 / 60) ** 60, abs=0.04)


def test_registration_decides_teams_and_flags_fact_sheets(tmp_path, upload, rank):
    (tmp_path / "teams.csv").write_text(TEAMS, encoding="utf-8-sig")
    upload("1", range(20), "ann", ("ärzte ", "Ann", "Uni  Köln"))
    upload("2", range(50), "Anna", ("Ärzte", "anna", "Uni Köln"))
    upload("3", range(60), "ann", status="Cancelled")
    upload("4", range(40), "bob", ("Ärzte", "bob", "MIT"), gflops_224=1)
    upload("5", range(60), "mallory", ("Bees", "bob", "MIT"))
    upload("6", range(10), "eve", gflops_224=0.1)
    upload("7", range(60), "eve", peak_memory_gb=9)
    ranking = rank(teams=tmp_path / "teams.csv")
    assert [(row.team, row.submission) for row in ranking.ranking] == [
        ("Ärzte", "2"),
        ("Bees", "4"),
        (HOSTILE, "6"),
    ]
    assert [row.flags for row in ranking.ranking] == [
        ["The team uploaded from 2 accounts. The rules allow one."],
        ['The fact sheet gives the team name "Ärzte", but "Bees" is registered.'],
        ["It has no fact sheet."],
    ]
    reasons = {left.submission: left.reason for left in ranking.left_out}
    assert "Cancelled" in reasons["3"] and "not registered" in reasons["5"] and "limit is 8" in reasons["7"]
    assert "These accounts are not in the registration list: mallory." in ranking.notes
    assert [upload.submission for upload in ranking.uploads] == list("1234567")
    assert [prize.amount for prize in ranking.prizes] == [6000, 3000, 1000]
    assert [[candidate.team for candidate in award.candidates] for award in ranking.awards] == [
        [HOSTILE, "Bees", "Ärzte"],
        [],
        ["Bees"],
    ]


def test_verdicts_bring_measured_figures(upload, judge, rank):
    judge(upload("cheat", range(60), "x"), "fail", [fail("scores_differ", "B fell.")])
    upload("second try", range(10), "x")
    judge(
        upload("heavy", range(50)),
        "review",
        [review("memory", "More memory.")],
        measured=Figures(None, 100, 6, "cpu"),
    )
    honest = upload("honest", range(45))
    judge(honest, "pass", measured=Figures(0.001, 18.5, 4, "cpu"))
    judge(honest, "fail", folder="heavy/package")
    judge(honest, "fail", folder="killed/.scratch-1/package")
    judge(upload("advised", range(20)), "fail", advisory=True)
    ranking = rank()
    assert teams(ranking) == ["honest", "heavy", "advised", "x"]
    heavy = ranking.ranking[1]
    assert (heavy.scores["efficiency"], heavy.scores["peak_memory_gb"]) == (0.6667, 6)
    assert heavy.intervals["final"][0] < heavy.scores["final"] < heavy.intervals["final"][1]
    assert heavy.flags == ["The rerun needs review: More memory."]
    assert ranking.ranking[3].flags == ["Another upload of this team failed its rerun."]
    assert ranking.left_out[0].reason == "The rerun failed: B fell."
    assert ranking.prizes[0].open_questions == []


def test_sizes_that_the_weights_contradict(upload, rank):
    upload("a", range(30), stored=50_000)
    upload("b", range(20), parameters_m=100, peak_memory_gb=0.01)
    understated, hollow = (" ".join(row.flags) for row in rank().ranking)
    assert "hold 0.05 M values" in understated
    assert "have only" in hollow and "too little" in hollow


def test_the_cache_is_used_and_never_stale(tmp_path, upload, rank, monkeypatch):
    calls = []
    for name in ("score_validated", "scores_on_draws"):
        real = getattr(score_cache, name)
        monkeypatch.setattr(score_cache, name, lambda *given, f=real: calls.append(f.__name__) or f(*given))
    upload("a", range(30))
    first = rank()
    assert (rank(), calls) == (first, ["score_validated", "scores_on_draws"])
    for file in (tmp_path / "cache").rglob("*.npz"):
        file.write_bytes(b"damaged")
    assert (rank(), len(calls)) == (first, 4)
    upload("b", range(20))
    assert (teams(rank()), len(calls)) == (["a", "b"], 6)
    upload("a", range(60))
    assert rank().ranking[0].scores["tagging"] == 100
    assert [(folder / ".gitignore").is_file() for folder in (tmp_path / "cache").iterdir()] == [True]
    for name in "ab":
        upload(name, range(60), parameters_m=501)
    with pytest.raises(SubmissionError, match="No submission can be ranked"):
        rank()


def test_the_cache_drops_what_kills_and_earlier_labels_left(tmp_path, upload, rank, reference):
    upload("a", range(30))
    for tags in (["park"], ["beach"]):
        shutil.rmtree(tmp_path / "split", ignore_errors=True)
        records = [{**park_records()[0], "tags": {"scene": tags}}, *park_records()[1:]]
        rules = rules_with({"weights": {"tagging": 1, "detection": 0, "captioning": 0}})
        rank(against=(corrected := make_reference(tmp_path, [], records, rules=rules)))
    [folder] = (tmp_path / "cache").iterdir()
    (leftover := folder / ".scores.npz.0123abcd.partial").touch()
    rank(against=corrected)
    assert not leftover.exists()
    rank()
    assert folder.is_dir() and len(list(folder.parent.iterdir())) == 2


def test_a_full_disk_is_blamed_on_the_cache(tmp_path, upload, reference, monkeypatch):
    def fail(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(score_cache, "ignore_in_git", fail)
    with pytest.raises(MumuError, match=r"Cannot write \S+rank-cache: No space"):
        cli.run(["rank", str(upload("a", range(30))), "--reference", str(reference.folder)])


@pytest.mark.parametrize("preset", ["compute", "memory"])
def test_the_noise_of_measuring_memory_decides_no_tie(tmp_path, upload, judge, rank, reference, preset):
    rules = rules_with(
        {"weights": {"tagging": 1, "detection": 0, "captioning": 0}, "efficiency": {"preset": preset}}
    )
    own = make_reference(tmp_path, [], park_records(), rules=rules)
    for name, day, memory in (("first", 1, 0.5207), ("second", 2, 0.5196), ("lighter", 3, 0.49)):
        judge(upload(name, range(30), name, day=day), measured=Figures(0.001, 18.5, memory), against=own)
    ranking = rank(against=own)
    assert teams(ranking) == ["lighter", "first", "second"]
    assert ranking.ranking[1].lead.tie_break == "the earlier upload"
    assert codes(ranking, "first") == codes(ranking, "second") == ["tie"]
    assert "the earlier upload" in ranking.prizes[2].remarks[0]


def test_the_noise_of_measuring_memory_outweighs_no_score_and_wins_no_award(tmp_path, upload, judge, rank):
    weights = {"tagging": 1, "detection": 0, "captioning": 0}
    rules = rules_with({"weights": weights, "efficiency": {"preset": "memory", "alpha": 1}})
    own = make_reference(tmp_path, [], park_records(), rules=rules)
    for name, right, memory in (("better", 60, 4.07), ("lucky", 59, 4)):
        judge(upload(name, range(right), name), measured=Figures(0.001, 18.5, memory), against=own)
    ranking = rank(against=own)
    assert teams(ranking) == ["better", "lucky"] and ranking.awards[0].team == "better"
    assert ranking.ranking[0].lead.tie_break == "the final score at equal memory"
    assert not ranking.prizes[0].provisional


@pytest.mark.parametrize("cost", ["peak_memory_gb", "gflops_224"])
def test_being_the_only_one_who_was_measured_wins_no_prize(upload, judge, rank, cost):
    judge(upload("measured", range(30), **{cost: 4}), measured=Figures(**{cost: 1}))
    lighter = upload("lighter", range(30), **{cost: 3})
    ranking = rank()
    assert holders(ranking)["Prize 1"] == "measured?" and "Prize 1" in ranking.uploads[0].holds_up
    judge(lighter, measured=Figures(**{cost: 2}))
    assert holders(rank())["Prize 1"] == "measured"


def test_a_rerun_that_is_too_small_or_stale_stays_open(upload, judge, rank):
    judge(upload("sampled", range(60)), coverage=Coverage(60, 2, 0))
    judge(upload("nearly all", range(40)), coverage=Coverage(60, 59, 0))
    judge(upload("old", range(20)), against=None)
    ranking = rank()
    assert [codes(ranking, team) for team in teams(ranking)] == [["small_sample"]] * 2 + [["stale_verdict"]]
    assert [row.coverage for row in ranking.ranking] == [(2, 60), (59, 60), (61, 61)]
    assert all(prize.provisional for prize in ranking.prizes)


def test_answers_that_a_passing_rerun_did_not_give_win_no_place(upload, judge, rank, reference):
    def tags_lose(points):
        return {"scores": {"tagging": ScoreChange(50, 50 - points, 5)}, "coverage": Coverage(60, 60, 2)}

    judge(upload("clear", range(50)), **tags_lose(4))
    judge(upload("close", range(31)), **tags_lose(4))
    unlabelled = judge(upload("unlabelled", range(30)), coverage=Coverage(60, 60, 5))
    folder = unlabelled.parents[1] / "reruns/unlabelled"
    verdict = read_verdict(folder)
    write_verdict(verdict.stamped(verdict.submission_sha256, Basis.of(reference.rules, None)), folder)
    ranking = rank()
    assert [codes(ranking, team) for team in teams(ranking)] == [[], ["lower_in_rerun"], ["stale_verdict"]]
    assert "5 of its answers differ" in ranking.ranking[2].flags[0]


def test_what_is_no_upload_in_a_folder_of_uploads_is_named(upload, rank):
    upload("1", range(30), "ann").with_name("late.rar").touch()
    [note] = (note for note in rank().notes if "not ranked" in note)
    assert "late.rar" in note and "1.json" not in note


def test_the_dates_the_caps_and_a_rerun_on_the_platform(upload, rank):
    for name, right, day in (("0", 5, 1), ("1", 10, 1), ("2", 50, 1), ("3", 20, 2), ("4", 60, 3)):
        upload(name, range(right), "ann", day=day)
    failed = upload("5", range(30), "bob", day=5, status="Failed")
    upload("6", range(30), "bob", day=9).write_bytes(failed.read_bytes())
    for path, status, day in ((failed, "Failed", 5), (failed.with_stem("6"), "Finished", 9)):
        version_1 = PlatformRecord(None, "bob", datetime(2026, 7, day, tzinfo=UTC), status)
        write_record(path.with_suffix(".json"), version_1)
    upload("7", range(60), "cat", day=6)
    early = upload("8", range(10), "dan", day=0)
    upload("9", range(10), "dan", day=4).write_bytes(early.read_bytes())
    ranking = rank()
    assert [(row.team, row.submission, row.uploaded.day) for row in ranking.ranking] == [
        ("bob", "5", 5),
        ("ann", "3", 2),
        ("dan", "9", 4),
    ]
    assert {left.submission: left.reason for left in ranking.left_out} == {
        "2": "The team had used up its 2 uploads on 2026-07-01.",
        "4": "The team had used up its 3 uploads in all.",
        "6": "It is the same file as upload 5, and counts once.",
        "7": "It came at 2026-07-06 10:00:00 UTC, and the phase closed at 2026-07-05 23:59:59.",
        "8": "It came at 2026-06-30 10:00:00 UTC, and the phase opened at 2026-07-01 00:00:00.",
    }


def test_a_failed_file_that_comes_again_takes_no_earlier_upload_s_place(upload, rank):
    failed = upload("1", range(10), "ann", status="Failed").read_bytes()
    for name, right, day in (("2", 20, 2), ("3", 30, 2), ("4", 40, 3)):
        upload(name, range(right), "ann", day=day)
    upload("5", (), "ann", day=4).write_bytes(failed)
    ranking = rank()
    assert [row.submission for row in ranking.ranking] == ["4"]
    assert {left.submission: left.reason for left in ranking.left_out} == {
        "1": "Its status on the platform is Failed.",
        "5": "The team had used up its 3 uploads in all.",
    }


def test_a_file_that_a_cap_refused_counts_when_it_comes_again_in_time(upload, rank):
    for name in "01":
        upload(name, range(10), "ann")
    best = upload("2", range(50), "ann").read_bytes()
    for name, day in (("3", 1), ("4", 2), ("5", 3)):
        upload(name, (), "ann", day=day).write_bytes(best)
    upload("6", range(60), "ann", day=4)
    ranking = rank()
    assert [(row.submission, row.uploaded.day) for row in ranking.ranking] == [("4", 2)]
    assert {left.submission: left.reason for left in ranking.left_out} == {
        "2": "The team had used up its 2 uploads on 2026-07-01.",
        "3": "It is the same file as upload 2, and counts once.",
        "5": "It is the same file as upload 2, and counts once.",
        "6": "The team had used up its 3 uploads in all.",
    }


@pytest.mark.parametrize("lacking", ["settings", "dates", "record", "the server's time", "a last pull"])
def test_a_prize_waits_until_its_upload_is_known_to_be_in_time(upload, judge, rank, jury, lacking):
    record = judge(upload("1", range(30))).with_suffix(".json")
    given = {"settings": {"settings": None}, "dates": {"settings": load_settings()}}.get(lacking, {})
    if lacking == "record":
        record.unlink()
    elif lacking == "a last pull":
        write_pull_time(record.parent, datetime(2026, 7, 2, tzinfo=UTC))
    elif not given:
        write_record(record, PlatformRecord(created_when=datetime(2026, 7, 2, tzinfo=UTC)))
    ranking = rank(**given)
    assert (holders(ranking)["Prize 1"], codes(ranking, "1")) == ("1?", ["time_unknown"])
    decide(jury, ranking, "1", "settle", "It came by mail, in time.")
    [prize] = rank(**given).prizes
    assert not prize.provisional
    assert prize.remarks == ["The jury waived the check of its upload time: It came by mail, in time."]


@pytest.mark.parametrize(
    ("status", "day", "holder"), [("Lost", 1, "ann?"), ("Running", 1, "ann?"), ("Lost", 9, "ann")]
)
def test_an_upload_that_could_not_be_scored_yet_holds_the_prizes(
    upload, judge, rank, jury, status, day, holder
):
    judge(upload("1", range(30), "ann"))
    path = upload("2", range(50), "bob", status=status, day=day)
    if status == "Lost":
        path.unlink()
    assert holders(rank())["Prize 1"] == holder
    decide(jury, rank(), "2", "accept")
    assert holders(rank())["Prize 1"] == "ann"


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format_version": 1, "owner": 7}', b"\xff\x00{"])
def test_a_damaged_record_leaves_out_one_upload_and_holds_its_prize(upload, judge, rank, content):
    judge(upload("1", range(30), "ann"))
    upload("2", range(50), "bob").with_suffix(".json").write_bytes(content)
    ranking = rank()
    assert teams(ranking) == ["ann"] and "2.json" in ranking.left_out[0].reason
    assert ranking.prizes[0].open_questions == ['It depends on the open questions about upload 2 of "2".']
