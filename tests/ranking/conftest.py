import pytest

from mumu.ranking.rank import RankingOptions, rank_submissions
from mumu_scoring.reproduction.verdict import Basis, Coverage, Verdict, write_verdict
from mumu_scoring.rules import rules_with
from mumu_scoring.submission.package import submission_digest
from tests.ranking.helpers import IMAGES, safetensors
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

WHOLE = Coverage(len(IMAGES), len(IMAGES), 0)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    rules = rules_with({"weights": {"tagging": 0.5, "detection": 0.5, "captioning": 0}})
    records = [record(name, tags={"scene": ["park"]}, objects=[box("dog", 0, 0, 9, 9)]) for name in IMAGES]
    categories = [{"name": "dog"}, {"name": "quokka", "novel": True}]
    return make_reference(tmp_path_factory.mktemp("rank"), categories, records, rules=rules, hidden=True)


@pytest.fixture
def upload(tmp_path):
    """Writes a ZIP that is right on the images in `right` and, given an owner, the platform's record."""

    def write(
        name,
        right,
        owner=None,
        sheet=None,
        *,
        status="Finished",
        stored=1000,
        day=1,
        rows=None,
        files=None,
        **costs,
    ):
        found = [box("dog", 0, 0, 9, 9, score=1)]
        rows = rows or [
            prediction(i, found, scene=["park"]) if int(i) in right else prediction(i) for i in IMAGES
        ]
        content = document(rows)
        content["model_info"] |= {"parameters_m": 0.001, **costs}
        own = {"model/weights.safetensors": safetensors(name, stored), "README.md": name, **(files or {})}
        (tmp_path / "pulled").mkdir(exist_ok=True)
        path = write_zip(tmp_path / "pulled" / f"{name}.zip", package_files(content) | own)
        if owner:
            answers = sheet and dict(
                zip(("team_name", "codabench_username", "affiliation"), sheet, strict=True)
            )
            known = {"owner": owner, "status": status, "created_when": f"2026-07-0{day}T10:00:00+00:00"}
            write_json(path.with_suffix(".json"), {"format_version": 1, "fact_sheet": answers, **known})
        return path

    return write


@pytest.fixture
def judge(tmp_path, reference):
    """Writes a verdict. With `against=None` it records no rules or labels, as in the first release."""

    def write(path, outcome="pass", reasons=(), folder=None, against=reference, coverage=WHOLE, **more):
        basis = against and Basis.of(against.rules, against)
        verdict = Verdict(verdict=outcome, reasons=list(reasons), coverage=coverage, **more)
        write_verdict(
            verdict.stamped(submission_digest(path), basis), tmp_path / "reruns" / (folder or path.stem)
        )
        return path

    return write


@pytest.fixture
def jury(tmp_path):
    (tmp_path / "jury.yaml").touch()
    return tmp_path / "jury.yaml"


@pytest.fixture
def rank(tmp_path, reference, jury):
    def run(paths=None, against=reference, **given):
        verdicts = tmp_path / "reruns" if (tmp_path / "reruns").exists() else None
        options = RankingOptions(tmp_path / "cache", resamples=200, verdicts=verdicts, jury=jury, **given)
        return rank_submissions(paths or [tmp_path / "pulled"], against, options)

    return run
