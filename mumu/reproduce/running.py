"""One reproduction, from a submission to verdict.json and the jury's page."""

import json
import logging
import math
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from mumu.reproduce.environment import InstallError, build_environment, locate_python
from mumu_ingestion import RunError, defaults
from mumu_ingestion.journal import RERUN_FILES, STATE_FILE, stored_identity
from mumu_ingestion.rerun import Plan, rerun
from mumu_ingestion.sandbox import (
    Interpreter,
    Workspace,
    describe_interpreter,
    describe_isolation,
    require_sandbox,
)
from mumu_ingestion.session import TimeAndMemoryLimits
from mumu_scoring.common.atomic import remove, write_text
from mumu_scoring.common.errors import MumuError, SubmissionError, listed
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.fingerprints import combine, file_fingerprints
from mumu_scoring.common.images import find_images
from mumu_scoring.common.outputs import SharedFolderKind, claim_output, ignore_in_git, json_has
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.reference.stored import Reference, checked_skip
from mumu_scoring.reproduction.audit import judge_audit
from mumu_scoring.reproduction.judge import Judgement, judge, without_rerun
from mumu_scoring.reproduction.page import render_verdict
from mumu_scoring.reproduction.reading import DamagedRerun, Rerun, read_rerun
from mumu_scoring.reproduction.record import RECORD_FILE
from mumu_scoring.reproduction.verdict import VERDICT_FILE, Audit, Basis, Verdict, fail, review, write_verdict
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import ANNOTATIONS_FILE
from mumu_scoring.submission.columns import Submission
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.package import open_package, submission_digest, unpack
from mumu_scoring.submission.requirements import Requirements, read_requirements
from mumu_scoring.submission.validation import validate_submission

log = logging.getLogger(__name__)

PAGE_FILE = "report.html"
AGREEMENT_FILE = "agreement.jsonl"
RERUN_FOLDER = "rerun"
_SCRATCH_PREFIX = ".scratch-"


def _is_a_verdicts_folder(folder: Path) -> bool:
    if (folder / VERDICT_FILE).is_file():
        return json_has(folder / VERDICT_FILE, "verdict", "reasons", "submission_sha256")
    return json_has(folder / RERUN_FOLDER / STATE_FILE, "identity", "seed")


_VERDICT = SharedFolderKind("verdict", _is_a_verdicts_folder)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `mumu reproduce`. Times are in seconds."""

    reference: Reference | None = None
    test_reference: Reference | None = None
    rules: Rules | None = None
    skip: Collection[str] = ()
    python: Path | str | None = None
    sandbox: bool = True
    predictor: str | None = None
    sample: int | None = None
    seed: int | None = None
    probes: int = defaults.PROBES
    deadline: float | None = None
    image_timeout: float = defaults.IMAGE_SECONDS
    load_timeout: float = defaults.LOAD_SECONDS
    memory_cap_gb: float | None = None
    restart: bool = False
    rejudge: bool = False


def reproduce_submission(
    submission: Path,
    images: Path,
    out: Path,
    options: Options | None = None,
    progress: Progress = no_progress,
) -> Verdict:
    """Rerun, measure and judge a submission. A run in `out` resumes, or is judged again if it is whole."""
    try:
        return _Reproduction(submission, images, out, options or Options(), progress).run()
    except RunError as error:
        raise MumuError(str(error)) from error


class _Reproduction:
    def __init__(
        self, path: Path, image_folder: Path, out: Path, options: Options, progress: Progress
    ) -> None:
        self.path, self.image_folder, self.out = path, image_folder, out.resolve()
        self.options, self.progress = options, progress
        self.ends_at = time.monotonic() + (math.inf if options.deadline is None else options.deadline)
        self.notes: list[str] = []
        self.is_audit = False
        self.references = [labels.folder for labels in (options.reference, options.test_reference) if labels]
        if options.reference and options.rules:
            raise MumuError("A reference brings its own rules. Leave out --rules.")
        if options.rejudge and options.restart:
            raise MumuError("--restart would discard the answers that --rejudge needs. Leave one out.")
        self.rules = options.reference.rules if options.reference else options.rules or load_rules()
        checked_skip(options.skip)
        if options.sandbox and not options.rejudge:
            require_sandbox()
        self.images = find_images(image_folder)
        python = None if options.rejudge else options.python
        self.named_python = describe_interpreter(locate_python(python)) if python else None

    def run(self) -> Verdict:
        if self.path.is_file() and self.path.suffix.lower() == ".json":
            raise MumuError(f"{self.path} holds only predictions. A rerun needs the whole submission.")
        if self.out.is_relative_to(self.path.resolve()):
            raise MumuError(f"--out must lie outside the submission {self.path}.")
        validation = validate_submission(self.path, rules=self.rules)
        if validation.submission is not None:
            self._match_images(set(validation.submission.image_ids))
        digest = submission_digest(self.path)
        if self.options.rejudge:
            self._check_stored_run(digest)
        with claim_output(self.out, _VERDICT, [self.path, self.image_folder, *self.references]):
            ignore_in_git(self.out)
            discarded = [self.out / RERUN_FOLDER / name for name in RERUN_FILES if self.options.restart]
            for stale in (*self.out.glob(f"{_SCRATCH_PREFIX}*"), *discarded):
                remove(stale)
            if validation.submission is None:
                message = f"The submission breaks the rules, so it was not run.\n{validation.report()}"
                judgement = without_rerun(fail("invalid_submission", message))
            else:
                judgement = self._rerun_and_judge(validation.submission, digest)
            return self._write(judgement, digest)

    def _match_images(self, submitted: set[str]) -> None:
        reference, test = self.options.reference, self.options.test_reference
        self.is_audit = submitted.isdisjoint(self.images)
        if self.is_audit and reference is None:
            raise MumuError(
                f"No image in {self.image_folder} is in the submission: it has ids such as "
                f'"{min(submitted)}", and the folder such as "{min(self.images)}". '
                "Name the images of the phase that it was made for, or give an audit set its --reference."
            )
        wanted = set(reference.image_ids) if reference and self.is_audit else submitted
        if extra := self.images.keys() - wanted:
            where = "reference" if self.is_audit else "submission"
            self.notes.append(f"{len(extra):,} of the images are not in the {where}, and were left out.")
        self.images = {image_id: path for image_id, path in self.images.items() if image_id in wanted}
        if reference and self.images.keys().isdisjoint(reference.image_ids):
            raise MumuError(
                f"The reference {reference.folder} has none of these images. Name that of their split."
            )
        if test is None:
            return
        if reference is None or not self.is_audit:
            raise MumuError("--test-reference is for an audit, but the submission has these very images.")
        if not submitted.issuperset(test.image_ids):
            raise MumuError(
                f"The submission was not made for {test.folder}. Name the reference of its phase."
            )
        if (test.categories, test.rules) != (reference.categories, reference.rules):
            raise MumuError(
                f"{reference.folder} and {test.folder} differ in their categories or rules, so their scores "
                "cannot be compared. Use the audit set of `mumu data split`, and prepare both alike."
            )

    @cached_property
    def _images_fingerprint(self) -> str:
        digests = file_fingerprints(list(self.images.values()), self.progress)
        return combine(f"{digest} {image_id}" for image_id, digest in zip(self.images, digests, strict=True))

    def _identity(self, digest: str) -> dict[str, Any]:
        """Stored answers are reused only while all of this stays the same."""
        return {
            "submission": digest,
            "python": str(self.named_python.executable) if self.named_python else None,
            "images": self._images_fingerprint,
            "predictor": self.options.predictor,
            "isolation": self.options.sandbox,
        }

    def _check_stored_run(self, digest: str) -> None:
        stored, now = stored_identity(self.out / RERUN_FOLDER), self._identity(digest)
        if not stored or not (self.out / RERUN_FOLDER / RECORD_FILE).is_file():
            raise MumuError(f"{self.out} holds no run that has ended. Leave out --rejudge to run the model.")
        sizes = [[image_id, path.stat().st_size] for image_id, path in sorted(self.images.items())]
        if stored.get("images") == file_digest(json.dumps(sizes).encode()):  # As version 1 recorded them.
            now["images"] = stored["images"]
        if other := [name for name in ("submission", "images") if stored.get(name) != now[name]]:
            raise MumuError(f"The run in {self.out} differs from this call in: {', '.join(other)}.")

    def _finished_run(self, digest: str) -> Rerun | None:
        """The stored run, if running again would add nothing to it."""
        options, folder = self.options, self.out / RERUN_FOLDER
        if stored_identity(folder) != self._identity(digest):
            return None
        try:
            run = read_rerun(folder, self.rules)
        except DamagedRerun:
            return None
        record, wanted = run.record, min(options.sample or len(self.images), len(self.images))
        is_whole = len(run.answers) == len(run.image_ids) == wanted and not (
            record.halt or record.probe_error
        )
        is_as_asked = len(record.probes) >= min(options.probes, wanted) and options.seed in (
            None,
            record.seed,
        )
        return run if is_whole and is_as_asked else None

    def _rerun_and_judge(self, submission: Submission, digest: str) -> Judgement:
        options, folder, declared = self.options, self.out / RERUN_FOLDER, submission.model_info
        is_fresh = stored_identity(folder).get("python") is None if options.rejudge else not self.named_python
        try:
            requirements = self._requirements() if is_fresh else Requirements()
            run = read_rerun(folder, self.rules) if options.rejudge else self._finished_run(digest)
            if run is None:
                self._run_model(requirements, digest)
                run = read_rerun(folder, self.rules)
            else:
                log.info("Judging the stored answers. The model is not run again.")
        except SubmissionError as error:
            return without_rerun(fail("invalid_submission", str(error)), declared)
        except InstallError as error:
            return without_rerun(review("environment_failed", str(error)), declared, self.notes)
        except DamagedRerun as error:
            return without_rerun(review("record_damaged", str(error)), declared, self.notes)
        if self.is_audit and options.reference:
            references = options.reference, options.test_reference
            return judge_audit(run, submission, *references, skip=options.skip, notes=self.notes)
        return judge(run, submission, self.rules, options.reference, skip=options.skip, notes=self.notes)

    def _requirements(self) -> Requirements:
        with open_package(self.path, self.rules.upload, Findings()) as package:
            requirements = read_requirements(package)
        if requirements.left_out:
            self.notes.append(
                f"Left out of the environment, as no Python package: {listed(requirements.left_out)}."
            )
        if requirements.changed:
            self.notes.append(f"Installed {listed(requirements.changed)}.")
        return requirements

    def _run_model(self, requirements: Requirements, digest: str) -> None:
        # Beside the output and not in the temporary folder, which is often too small for an environment.
        with tempfile.TemporaryDirectory(
            prefix=_SCRATCH_PREFIX, dir=self.out, ignore_cleanup_errors=True
        ) as root:
            workspace = Workspace(Path(root))
            unpack(self.path, workspace.package, self.rules)
            python, not_installed = self.named_python, list[str]()
            if python is None:
                python, not_installed = build_environment(requirements.lines, workspace.root / "environment")
            log.info(f"Isolation: {describe_isolation(self.options.sandbox)['description']}")
            plan = self._plan(python, not_installed)
            rerun(workspace, plan, self.out / RERUN_FOLDER, self._identity(digest), self.progress)

    def _plan(self, interpreter: Interpreter, not_installed: list[str]) -> Plan:
        options = self.options
        cap = options.memory_cap_gb or defaults.CAP_OVER_LIMIT * self.rules.limits.peak_memory_gb
        labels = self.image_folder.resolve().parent / ANNOTATIONS_FILE
        return Plan(
            images=self.images,
            interpreter=interpreter,
            sandboxed=options.sandbox,
            limits=TimeAndMemoryLimits(options.load_timeout, options.image_timeout, cap, self.ends_at),
            predictor=options.predictor,
            sample=options.sample,
            seed=options.seed,
            probes=options.probes,
            concealed=[self.path, self.image_folder, labels, self.out, *self.references],
            not_installed=not_installed,
        )

    def _write(self, judgement: Judgement, digest: str) -> Verdict:
        verdict, reference = judgement.verdict, self.options.reference
        if self.is_audit and reference:
            verdict = msgspec.structs.replace(verdict, audit=verdict.audit or Audit(reference.digest))
            reference = self.options.test_reference
        verdict = verdict.stamped(digest, Basis.of(self.rules, reference))
        shown = Judgement(verdict, judgement.differences)
        page = render_verdict(shown, self.path.resolve().name, self.images, reference=reference)
        rows = ({"image_id": key, **one._asdict()} for key, one in sorted(judgement.by_image.items()))
        for earlier in (PAGE_FILE, AGREEMENT_FILE):
            remove(self.out / earlier)
        write_verdict(verdict, self.out)  # First, since it marks the folder as ours.
        write_text(self.out / PAGE_FILE, page)
        write_text(self.out / AGREEMENT_FILE, msgspec.json.Encoder().encode_lines(rows).decode())
        return verdict
