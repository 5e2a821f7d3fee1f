"""Check a competition on the server: its files, what a visitor can read, and a trial upload to each phase."""

import io
import json
import logging
import tempfile
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mumu.bundle.archive import DamagedZipError, open_zip, read_content
from mumu.bundle.check import is_uuid, require_acceptable
from mumu.bundle.downloads import downloads_of, id_list
from mumu.bundle.kit import SAMPLE_SUBMISSION
from mumu.bundle.leaks import Secrets
from mumu.bundle.manifest import MANIFEST, entry_name
from mumu.bundle.record import read_competition_record
from mumu.bundle.settings import PHASES, SCORED_PHASES
from mumu.codabench.client import POLL_S, Platform, RefusedError
from mumu.codabench.pulling import listed_rows
from mumu.codabench.resources import Competition, DataSet, PhaseInfo, Upload
from mumu.codabench.uploading import paired_phases, same_content
from mumu_data import Challenge
from mumu_data.challenge import PUBLIC_TEST, SECRET_SPLITS, VALIDATION
from mumu_scoring.common.archives import Files, write_zip
from mumu_scoring.common.codabench_worker import WAITING, storage_name
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.reference.stored import IMAGE_IDS_FILE, MANIFEST_FILE
from mumu_scoring.rules import load_rules
from mumu_scoring.submission.package import PREDICTIONS_FILE

logger = logging.getLogger(__name__)

TRIAL_NAME = "mumu-verify.zip"


@dataclass
class Verification:
    readable: list[tuple[str, str]] = field(default_factory=list)
    """What a visitor without a login can read, and what it holds."""
    trials: list[tuple[str, str]] = field(default_factory=list)
    """Each phase, and how the sample did in it."""
    findings: list[str] = field(default_factory=list)


def verify_competition(
    platform: Platform,
    number: int,
    bundle: Path,
    challenge: Challenge,
    *,
    wait_s: float,
    progress: Progress = no_progress,
) -> Verification:
    require_acceptable(bundle)
    competition, result = platform.organized_competition(number), Verification()
    secrets = _SecretSearch(challenge, progress)
    with open_zip(bundle) as archive, Platform(str(platform.address), retries=platform.retries) as visitor:
        if any(_kit_ids(archive, split) != ids for split, ids in secrets.id_lists.items()):
            raise MumuError(f"{bundle} was not built from {challenge.folder}. Name its --challenge.")
        manifest = yaml.safe_load(archive.read(MANIFEST))
        # The key shows an unpublished competition as everyone will see it.
        query = {"secret_key": competition.secret_key}
        shown = visitor.ask("GET", f"/api/competitions/{number}/", Competition, params=query)
        _check_pages(shown, manifest, archive, secrets, result)
        for done, (phase, wanted, paths) in enumerate(paired_phases(shown, manifest), start=1):
            result.findings += phase.differences(wanted)
            result.findings += (
                f"{phase.name}: {role} is missing." for role in paths.keys() - phase.data_sets
            )
            for role, data in phase.data_sets.items():
                _check_data_set(
                    visitor, f"{phase.name}: {role}", data, paths.get(role), archive, secrets, result
                )
            rows = visitor.ask("GET", f"/api/phases/{phase.id}/get_leaderboard/", dict)["submissions"]
            result.readable.append(
                (f"{phase.name}: leaderboard", f"{len(rows)} row(s), with fact sheets and reports")
            )
            progress("Checking the phases' files", done, len(shown.phases))
        _try_sample(platform, competition, archive, secrets.id_lists, wait_s, result)
    return result


def _kit_ids(bundle: zipfile.ZipFile, split: str) -> bytes | None:
    name = f"starting_kit/image_ids/{storage_name(split)}.txt"
    return bundle.read(name) if name in bundle.namelist() else None


class _SecretSearch:
    def __init__(self, challenge: Challenge, progress: Progress) -> None:
        downloads, record = downloads_of(challenge, progress), read_competition_record(challenge.folder)
        self.id_lists = {name: id_list(downloads[name].pictures) for name in SCORED_PHASES}
        self._generated = challenge.generated
        rules, public_names = (record.rules, record.settings.public_names) if record else (load_rules(), ())
        self._text = Secrets(downloads, rules, public_names)
        tests = [download for name, download in downloads.items() if name in SECRET_SPLITS]
        self._split_of_id = {picture.image_id: test.name for test in tests for picture in test.pictures}
        self._split_of_image = {
            picture.sha256: test.name
            for test in tests
            if test.name != PUBLIC_TEST
            for picture in test.pictures
        }

    def in_files(self, files: Files, prefix: str = "") -> list[str]:
        """`prefix` is the files' folder in the bundle."""
        if self._generated:
            return []
        if MANIFEST_FILE in files and IMAGE_IDS_FILE in files:
            ids = json.loads(read_content(files[IMAGE_IDS_FILE]))
            return [
                f"the labels of {split}"
                for split in sorted({self._split_of_id.get(i, "") for i in ids} - {""})
            ]
        splits = {self._split_of_image.get(file_digest(content), "") for content in files.values()} - {""}
        named = {prefix + name: content for name, content in files.items()}
        return [
            *(f"images of {split}" for split in sorted(splits)),
            *dict.fromkeys(self._text.in_files(named)),
        ]


def _check_pages(
    shown: Competition,
    manifest: dict[str, Any],
    bundle: zipfile.ZipFile,
    secrets: _SecretSearch,
    result: Verification,
) -> None:
    texts = {page.title: page.content for page in shown.pages} | {"Terms": shown.terms or ""}
    result.readable.append(("Pages", ", ".join(texts)))
    for title, path in [
        *((page["title"], page["file"]) for page in manifest["pages"]),
        ("Terms", manifest["terms"]),
    ]:
        if texts.get(title, "").split() != bundle.read(entry_name(path)).decode().split():
            result.findings.append(f"The page {title} differs from the bundle's.")
    if leaks := secrets.in_files({title: text.encode() for title, text in texts.items()}):
        result.findings.append(f"Secret: anyone can read {listed(leaks)}.")
    if shown.docker_image != manifest["docker_image"]:
        result.findings.append(f"The image is {shown.docker_image}, not {manifest['docker_image']}.")
    if shown.leaderboards[0].submission_rule != (rule := manifest["leaderboards"][0]["submission_rule"]):
        result.findings.append(f"The leaderboard's rule is not {rule}.")
    if shown.queue and shown.queue.broker_url:
        result.readable.append(("Queue", "its address and password"))
        result.findings.append("Secret: anyone can read the password of your queue. Use the default queue.")


def _check_data_set(
    visitor: Platform,
    what: str,
    data: DataSet,
    path: str | None,
    bundle: zipfile.ZipFile,
    secrets: _SecretSearch,
    result: Verification,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        download, unpacked = Path(scratch, "download.zip"), Path(scratch, "unpacked")
        try:
            visitor.download_data_set(data, download)
            if path is None or not (
                path == data.key if is_uuid(path) else same_content(bundle, path, download)
            ):
                result.findings.append(f"{what} differs from the bundle's.")
            with open_zip(download) as archive:
                archive.extractall(unpacked)
        except (RefusedError, DamagedZipError):
            result.findings.append(f"{what} cannot be downloaded as a whole ZIP.")
            return
        files: Files = {
            file.relative_to(unpacked).as_posix(): file for file in unpacked.rglob("*") if file.is_file()
        }
        tops = sorted({name.partition("/")[0] + "/" * ("/" in name) for name in files})
        size = f"{len(files):,} file(s), {download.stat().st_size / 1e6:.1f} MB"
        result.readable.append((what, f"{size}: {listed(tops)}"))
        if leaks := secrets.in_files(files, "" if path is None or is_uuid(path) else f"{entry_name(path)}/"):
            result.findings.append(f"Secret: {what} gives anyone {listed(leaks)}.")


def _try_sample(
    platform: Platform,
    competition: Competition,
    bundle: zipfile.ZipFile,
    id_lists: dict[str, bytes],
    wait_s: float,
    result: Verification,
) -> None:
    """The trial uploads are deleted again, so that they use up no cap and stay off the leaderboard."""
    trials: dict[int, PhaseInfo] = {}
    try:
        for name, phase in zip(PHASES, competition.phases, strict=False):
            ids = id_lists.get(name, id_lists[VALIDATION]).decode().removesuffix("\n").split("\n")
            trials[_submit_sample(platform, competition, phase, bundle, ids)] = phase
        logger.info("Submitted the kit's sample to each phase. Waiting for Codabench's worker.")
        deadline = time.monotonic() + wait_s
        for number, phase in trials.items():
            while (row := _row(platform, number)).is_running and time.monotonic() < deadline:
                time.sleep(POLL_S)
            scores = {score.column_key: float(score.score) for score in row.scores}
            if row.has_scores:
                outcome = "validated" if scores["final"] == WAITING else f"final {scores['final']:.4f}"
                result.trials.append((phase.name, outcome))
            else:
                result.trials.append((phase.name, row.status))
                result.findings.append(f"{phase.name} is broken: {_why_not(platform, row, wait_s)}")
    finally:
        for number in trials:
            platform.ask("DELETE", f"/api/submissions/{number}/", dict)


def _submit_sample(
    platform: Platform, competition: Competition, phase: PhaseInfo, bundle: zipfile.ZipFile, ids: list[str]
) -> int:
    for row in listed_rows(platform, phase.id):
        if (row.filename, row.owner) == (TRIAL_NAME, platform.username()):  # A killed run left it.
            platform.ask("DELETE", f"/api/submissions/{row.id}/", dict)
    with zipfile.ZipFile(io.BytesIO(bundle.read(f"starting_kit/{SAMPLE_SUBMISSION}"))) as sample:
        files: Files = {name: sample.read(name) for name in sample.namelist()}
        document = json.loads(sample.read(PREDICTIONS_FILE))
    document["predictions"] = [document["predictions"][0] | {"image_id": image_id} for image_id in ids]
    with tempfile.TemporaryDirectory() as scratch:
        write_zip(
            path := Path(scratch, TRIAL_NAME), files | {PREDICTIONS_FILE: json.dumps(document).encode()}
        )
        return platform.submit(competition.id, phase.id, path)


def _row(platform: Platform, number: int) -> Upload:
    return platform.ask("GET", f"/api/submissions/{number}/", Upload)


def _why_not(platform: Platform, row: Upload, wait_s: float) -> str:
    if row.is_running:
        return (
            f"after {wait_s:g} s, the sample's status is {row.status}, with no scores. Try a longer --wait."
        )
    lines = [f"the sample's status is {row.status}. {(row.status_details or '').partition('?')[0]}"]
    with tempfile.TemporaryDirectory() as scratch:
        for log in platform.details(row.id).logs:
            if log.name.endswith("stderr"):
                platform.fetch(log.data_file, path := Path(scratch, "log"), f"the log {log.name}")
                lines += path.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-5:]
    return "\n    ".join(lines)
