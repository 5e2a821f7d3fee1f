from datetime import UTC, datetime, timedelta

import pytest

from mumu.bundle.settings import load_settings
from mumu.codabench.records import FactSheet, PlatformRecord, write_record
from mumu.ranking.rank import RankingOptions, rank_submissions
from mumu_scoring.reproduction.verdict import Audit, Basis, Coverage, Verdict, write_verdict
from mumu_scoring.rules import rules_with
from mumu_scoring.submission.package import submission_digest
from tests.ranking.helpers import IMAGES, park_records, safetensors
from tests.scoring.samples import (
    box,
    document,
    make_reference,
    package_files,
    prediction,
    write_zip,
)

WHOLE = Coverage(len(IMAGES), len(IMAGES), 0)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    rules = rules_with({"weights": {"tagging": 0.5, "detection": 0.5, "captioning": 0}})
    records = park_records(lambda _: {"objects": [box("dog", 0, 0, 9, 9)]})
    categories = [{"name": "dog"}, {"name": "quokka", "novel": True}]
    return make_reference(tmp_path_factory.mktemp("rank"), categories, records, rules=rules, hidden=True)


@pytest.fixture
def upload(tmp_path):
    """Writes a ZIP that is right on the images in `right` and the platform's record."""

    def write(
        name,
        right,
        owner="",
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
        when = datetime(2026, 7, 1, 10, tzinfo=UTC) + timedelta(days=day - 1)
        known = {"owner": owner, "status": status, "fact_sheet": sheet and FactSheet(*sheet)}
        write_record(path.with_suffix(".json"), PlatformRecord(created_when=when, seen_when=when, **known))
        return path

    return write


@pytest.fixture
def judge(tmp_path, reference):
    """Writes a verdict, and an audit that passed. With `against=None` the verdict records no labels."""

    def write(
        path, outcome="pass", reasons=(), folder=None, against=reference, coverage=WHOLE, audited=True, **more
    ):
        verdicts = {
            folder or path.stem: Verdict(verdict=outcome, reasons=list(reasons), coverage=coverage, **more)
        }
        if audited and not folder:
            verdicts[f"{path.stem}-audit"] = Verdict(verdict="pass", reasons=[], audit=Audit("0" * 64))
        for name, verdict in verdicts.items():
            labels = against or (verdict.audit and reference)
            stamped = verdict.stamped(submission_digest(path), labels and Basis.of(labels.rules, labels))
            write_verdict(stamped, tmp_path / "reruns" / name)
        return path

    return write


@pytest.fixture
def jury(tmp_path):
    (tmp_path / "jury.yaml").touch()
    return tmp_path / "jury.yaml"


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "settings.yaml"
    path.write_text("""phases:
      validation: {start: 2026-01-01, end: 2026-01-02}
      public_test: {start: 2026-02-01, end: 2026-02-02}
      private_test: {start: 2026-07-01, end: 2026-07-05, max_submissions: 3, max_submissions_per_day: 2}
    """)
    return load_settings(path)


@pytest.fixture
def rank(tmp_path, reference, jury, settings):
    def run(paths=None, against=reference, **given):
        verdicts = tmp_path / "reruns" if (tmp_path / "reruns").exists() else None
        usual = {"resamples": 200, "verdicts": verdicts, "jury": jury, "settings": settings}
        options = RankingOptions(cache=tmp_path / "cache", **usual | given)
        return rank_submissions(paths or [tmp_path / "pulled"], against, options)

    return run
