import csv
import json
import struct

import openpyxl
import pytest
import yaml

from mumu.ranking import score_cache
from mumu.ranking.entries import ORDER
from mumu.ranking.rank import RankingOptions, rank_submissions
from mumu.ranking.registration import read_registration
from mumu_scoring import MumuError, SubmissionError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.reproduction.verdict import Figures, Verdict, fail, review, write_verdict
from mumu_scoring.rules import rules_with
from mumu_scoring.submission.package import submission_digest
from tests.scoring.samples import (
    box,
    document,
    make_reference,
    package_files,
    prediction,
    record,
    write_json,
    write_zip,
)

IMAGES = [f"{number:02}" for number in range(60)]
HOSTILE = '=HYPERLINK("x") <img src=x> [red]'
TEAMS = f"""Registrations 2026;;;

Team Name;Codabench Username;Affiliation;Student team
Ärzte;ann, anna;Uni Köln;no
Bees;bob;MIT;yes
{HOSTILE};eve;Lab;
"""


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    rules = rules_with({"weights": {"tagging": 0.5, "detection": 0.5, "captioning": 0}})
    records = [record(name, tags={"scene": ["park"]}, objects=[box("dog", 0, 0, 9, 9)]) for name in IMAGES]
    return make_reference(
        tmp_path_factory.mktemp("rank"), [{"name": "dog"}], records, rules=rules, hidden=True
    )


@pytest.fixture
def upload(tmp_path):
    """Writes a ZIP that is right on the images in `right` and, given an owner, the platform's record."""

    def write(name, right, owner=None, sheet=None, status="Finished", stored=1000, day=1, **model_info):
        found = [box("dog", 0, 0, 9, 9, score=1)]
        rows = [prediction(i, found, scene=["park"]) if int(i) in right else prediction(i) for i in IMAGES]
        content = document(rows)
        content["model_info"] |= {"parameters_m": 0.001, **model_info}
        header = json.dumps({"w": {"dtype": "U8", "shape": [stored], "data_offsets": [0, stored]}}).encode()
        weights = struct.pack("<Q", len(header)) + header + bytes(stored)
        files = package_files(content) | {"model/weights.safetensors": weights, "README.md": name}
        (tmp_path / "pulled").mkdir(exist_ok=True)
        path = write_zip(tmp_path / "pulled" / f"{name}.zip", files)
        if owner:
            answers = sheet and dict(
                zip(("team_name", "codabench_username", "affiliation"), sheet, strict=True)
            )
            known = {"owner": owner, "status": status, "created_when": f"2026-07-0{day}T10:00:00+00:00"}
            write_json(path.with_suffix(".json"), {"format_version": 1, "fact_sheet": answers, **known})
        return path

    return write


@pytest.fixture
def rank(tmp_path, reference):
    def run(**options):
        return rank_submissions(
            [tmp_path / "pulled"], reference, RankingOptions(tmp_path / "cache", resamples=200, **options)
        )

    return run


def teams(ranking):
    return [row.team for row in ranking.ranking]


def test_the_order_is_the_leaderboards():
    columns = yaml.safe_load(project_file("competition.yaml").read_text())["leaderboards"][0]["columns"]
    assert [(column["key"], column["sorting"]) for column in columns][: len(ORDER)] == list(ORDER)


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
    assert ranking.ranking[0].rank_by_preset == {"memory": 5}


def test_a_lead_is_told_from_noise_by_pairing(upload, rank):
    upload("a", range(50))
    upload("b", range(42))
    upload("c", range(19, 60))
    ranking = rank()
    first, second, _ = ranking.ranking
    assert first.intervals["final"][0] < second.intervals["final"][1], "unpaired intervals overlap"
    assert (first.lead.within_noise, second.lead.within_noise) == (False, True)
    assert 'lead over "c" is within noise' in ranking.prizes[1].open_questions[-1]
    assert rank() == ranking != rank(seed=1)


def test_a_lead_that_rests_on_one_rare_object_is_noise(tmp_path, reference):
    names = {image: "quokka" if image == "00" else "dog" for image in IMAGES}
    records = [record(i, tags={"scene": ["park"]}, objects=[box(names[i], 0, 0, 9, 9)]) for i in IMAGES]
    rare = make_reference(tmp_path, [{"name": "dog"}, {"name": "quokka"}], records, rules=reference.rules)
    files = []
    for team, labels in (("lucky", names), ("plain", dict.fromkeys(IMAGES, "dog"))):
        rows = [prediction(i, [box(labels[i], 0, 0, 9, 9, score=int(i) / 60)]) for i in IMAGES]
        files.append(write_json(tmp_path / f"{team}.json", document(rows)))
    lead = rank_submissions(files, rare, RankingOptions(tmp_path / "cache")).ranking[0].lead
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
        [],
        ['The fact sheet gives the team name "Ärzte", but "Bees" is registered.'],
        ["It has no fact sheet."],
    ]
    reasons = {left.submission: left.reason for left in ranking.left_out}
    assert "Cancelled" in reasons["3"] and "not registered" in reasons["5"] and "limit is 8" in reasons["7"]
    assert [prize.amount for prize in ranking.prizes] == [6000, 3000, 1000]
    assert [[candidate.team for candidate in award.candidates] for award in ranking.awards] == [
        ["Bees", "Ärzte"],
        [],
        ["Bees"],
    ]


def test_the_registration_list_as_a_workbook_and_its_faults(tmp_path):
    (tmp_path / "teams.csv").write_text(TEAMS.replace(HOSTILE, "7"))
    workbook = openpyxl.Workbook()
    for line in TEAMS.splitlines():
        workbook.active.append([7 if cell == HOSTILE else cell for cell in line.split(";")])
    workbook.save(tmp_path / "teams.xlsx")
    assert read_registration(tmp_path / "teams.xlsx") == read_registration(tmp_path / "teams.csv")
    for row, words in (
        ("Wasps;BOB;MIT;no", "earlier row"),
        ("Wasps;wes;MIT;maybe", "yes or no"),
        (";wes;MIT;", "empty"),
    ):
        (tmp_path / "teams.csv").write_text(TEAMS + row)
        with pytest.raises(MumuError, match=f"row 7.*{words}"):
            read_registration(tmp_path / "teams.csv")


def test_verdicts_bring_measured_figures(tmp_path, upload, rank):
    def judge(path, outcome, reasons=(), folder=None, **more):
        verdict = Verdict(
            verdict=outcome, reasons=list(reasons), submission_sha256=submission_digest(path), **more
        )
        write_verdict(verdict, tmp_path / "reruns" / (folder or path.stem))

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
    ranking = rank(verdicts=tmp_path / "reruns")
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
    scored, score_submission = [], score_cache.score_submission
    monkeypatch.setattr(
        score_cache, "score_submission", lambda *given: scored.append(1) or score_submission(*given)
    )
    upload("a", range(30))
    first = rank()
    assert (rank(), len(scored)) == (first, 1)
    next((tmp_path / "cache").glob("*.npz")).write_bytes(b"damaged")
    assert (rank(), len(scored)) == (first, 2)
    upload("a", range(60))
    assert rank().ranking[0].scores["tagging"] == 100
    upload("a", range(60), parameters_m=501)
    with pytest.raises(SubmissionError, match="No submission can be ranked"):
        rank()


def test_the_command_keeps_text_as_text(tmp_path, upload, reference, mumu, open_page):
    (tmp_path / "teams.csv").write_text(TEAMS)
    paths = upload("1", range(50), "eve", (HOSTILE, "eve", "Lab")), upload("Bees", range(20))
    arguments = ("rank", *paths, "--reference", reference.folder, "--teams", "teams.csv")
    assert HOSTILE in mumu(*arguments, cwd=tmp_path).stdout
    out = tmp_path / "outputs" / "ranking"
    assert json.loads(mumu(*arguments, "--json", cwd=tmp_path).stdout) == json.loads(
        (out / "ranking.json").read_text()
    )
    rows = list(csv.DictReader((out / "ranking.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["team"] for row in rows] == [f"'{HOSTILE}", "Bees"]
    for width in (1200, 360):
        page = open_page(out / "ranking.html", width)
        assert HOSTILE in page.inner_text("#standings")
        assert (page.locator("img").count(), page.locator("circle").count()) == (0, 6)
