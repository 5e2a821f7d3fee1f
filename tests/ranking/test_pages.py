"""The organizer's folder and the published results, as files and in a browser."""

import csv
import json
import re
import shutil
from itertools import combinations
from pathlib import Path

import pytest

from mumu.ranking.jury import read_jury
from mumu.ranking.publishing import publish_ranking, report_name
from mumu.ranking.results import read_ranking
from mumu.ranking.uploads import find_uploads
from mumu.ranking.writing import render, write_ranking
from mumu_scoring import MumuError
from mumu_scoring.common.files import value_digest
from mumu_scoring.reproduction.verdict import review
from mumu_scoring.rules import rules_with
from mumu_scoring.submission.package import submission_digest
from tests.ranking.helpers import HOSTILE, IMAGES, TEAMS, codes, decide
from tests.scoring.samples import write_json

RELEASED = Path(__file__).parents[1] / "compatibility" / "v1"
FIRST_RELEASE = Path(__file__).with_name("first_release")


def table(path, delimiter=","):
    return list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines(), delimiter=delimiter))


@pytest.fixture
def registered(tmp_path):
    (tmp_path / "teams.csv").write_text(f'{TEAMS}"x;=1+1;";xavier;École;\n', encoding="utf-8")
    return tmp_path / "teams.csv"


@pytest.mark.slow
def test_the_commands_keep_text_as_text(tmp_path, upload, reference, registered, mumu, open_page):
    paths = upload("1", range(50), "eve", (HOSTILE, "eve", "Lab")), upload("xavier", range(20))
    arguments = ("rank", *paths, "--reference", reference.folder, "--teams", registered)
    assert HOSTILE in mumu(*arguments, cwd=tmp_path).stdout
    out, site = tmp_path / "outputs/ranking", tmp_path / "outputs/results/public"
    printed = mumu(*arguments, "--json", cwd=tmp_path).stdout
    assert json.loads(printed) == json.loads((out / "ranking.json").read_text())
    assert "It has not been rerun yet" in mumu("publish", cwd=tmp_path, status=2).stderr
    mumu("publish", "--draft", cwd=tmp_path)
    for path in (out / "ranking.csv", site / "results.csv"):
        assert [row[1] for row in table(path)[1:]] == [f"'{HOSTILE}", "x;'=1+1;"]
        assert path.read_bytes().startswith(b"\xef\xbb\xbf") and "École" in table(path)[2]
        assert not any(cell.startswith("=") for row in table(path, ";") for cell in row)
    for path in (out / "ranking.html", site / "index.html", site.with_name("teams") / report_name(HOSTILE)):
        page = open_page(path, 390)
        assert HOSTILE in page.inner_text("#standings") and page.locator("img").count() == 0
    assert "Draft" in page.inner_text(".notice")
    assert page.locator("#uploads td:not(.name):not([data-label])").count() == 0


@pytest.mark.slow
def test_a_crowded_page_clips_nothing_and_its_labels_do_not_overprint(
    tmp_path, upload, judge, rank, open_page
):
    for number in range(14):
        name = f"Laboratory_of_multimodal_understanding_{number}"
        judge(upload(str(number), range(30 + number // 4), name, gflops_224=18 + number / 100))
    write_ranking(rank(), tmp_path / "out")
    for width in (1280, 1030, 390):
        page = open_page(tmp_path / "out/ranking.html", width)
        assert (
            page.eval_on_selector_all("td", "all => all.filter(td => td.scrollWidth > td.clientWidth)") == []
        )
        labels = [label.bounding_box() for label in page.locator("text.rank").all()]
        assert len(labels) >= 6
        for one, other in combinations(labels, 2):
            assert any(
                min(one[at] + one[size], other[at] + other[size]) <= max(one[at], other[at]) + 0.5
                for at, size in (("x", "width"), ("y", "height"))
            )


def test_ranking_again_keeps_the_earlier_one_and_says_why(tmp_path, upload, judge, rank, jury):
    judge(upload("gold", range(30)))
    judge(upload("pasted", range(60)), "review", [review("load_failed", "No module named model.")])
    first = write_ranking(rank(), out := tmp_path / "out")
    assert write_ranking(rank(), out) == first and not list(out.glob("earlier*"))
    decide(jury, first, "pasted", "disqualify", "It does not run.")
    changes = {change.what: change.why for change in write_ranking(rank(), out).changes}
    [why] = changes["Prize 1: from pasted (provisional) to gold"]
    assert why.startswith("pasted: Disqualified upload") and why.endswith("on 2026-08-01: It does not run.")
    assert read_ranking(out / "earlier-001.json") == first and (out / "earlier-001.html").is_file()


def test_the_public_gets_no_account_label_or_finding(tmp_path, upload, judge, rank, jury, registered):
    told = [review("crashed", f"It found a quokka in the park on image {IMAGES[7]}.jpg.")]
    judge(upload("1", range(50), "anna", ("Ärzte", "anna", "Uni Köln")), "review", told)
    judge(upload("2", range(40), "bob", ("Bees", "xavier", "MIT")))
    upload("3", range(60), "mallory")
    with pytest.raises(MumuError, match="Rank with --teams"):
        write_ranking(rank(), tmp_path / "accounts")
        publish_ranking(tmp_path / "accounts", tmp_path / "site", draft=True)
    ranking = rank(teams=registered)
    decide(jury, ranking, "3", "disqualify", "It was never approved.")
    write_ranking(rank(teams=registered), tmp_path / "out")
    publish_ranking(tmp_path / "out", tmp_path / "site", draft=True)
    public = "".join(path.read_text().lower() for path in (tmp_path / "site/public").iterdir())
    assert "ärzte" in public and "never approved" in public
    for secret in ("anna", "bob", "xavier", "mallory", "quokka", "park", "07.jpg", str(tmp_path)):
        assert secret not in public
    reports = {path.name: path.read_text() for path in (tmp_path / "site/teams").glob("*.html")}
    assert reports.keys() == {report_name("Ärzte"), report_name("Bees")}
    assert "another username" in reports[report_name("Bees")]
    assert not any(word in reports[report_name("Bees")] for word in ("anna", "quokka", "mallory"))


def test_what_the_second_release_stored_opens():
    stored = read_ranking(RELEASED / "ranking")
    assert re.search("<b>No team</b>.*Withheld Best Student Team", render("ranking.html", stored, links={}))
    assert read_jury(RELEASED / "jury.yaml") == stored.decisions
    assert [(upload.record.owner, upload.uploaded) for upload in find_uploads([RELEASED / "pulled"])] == [
        (row.account, row.uploaded) for row in stored.uploads
    ]


def test_the_rules_of_the_first_release_keep_their_hash():
    stored = json.loads((RELEASED / "reference/reference.json").read_text())["rules"]
    signature = read_ranking(FIRST_RELEASE).signature["rules"]
    assert value_digest(rules_with(stored))[:16] in signature
    assert value_digest(rules_with(stored | {"prizes": {"memory_tolerance": 0.05}}))[:16] not in signature


def test_a_ranking_and_a_verdict_of_the_first_release_open(tmp_path, upload, rank):
    out = shutil.copytree(FIRST_RELEASE, tmp_path / "out")
    with pytest.raises(MumuError, match="still provisional"):
        publish_ranking(out, tmp_path / "site")
    publish_ranking(out, tmp_path / "site", draft=True)
    assert table(tmp_path / "site/public/results.csv")[1][:4] == ["1", "First team", "", "28.6747"]
    assert "28.6747" in (tmp_path / "site/teams" / report_name("First team")).read_text()

    digest = submission_digest(upload("First team", range(30)))
    verdict = json.loads((RELEASED / "verdict/verdict.json").read_text())
    (tmp_path / "reruns").mkdir()
    write_json(tmp_path / "reruns/verdict.json", verdict | {"submission_sha256": digest})
    ranking = write_ranking(rank(), out)
    assert ranking.ranking[0].verdict == "pass" and "stale_verdict" in codes(ranking, "First team")
    assert "from rank 1 with 28.6747" in ranking.changes[-1].what
    assert (out / "earlier-001.json").read_bytes() == (FIRST_RELEASE / "ranking.json").read_bytes()
