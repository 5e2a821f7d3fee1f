"""One reproduction, from a submission to verdict.json and the jury's page."""

import logging
import math
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import msgspec

from mumu.reproduce.environment import InstallError, build_environment, locate_python
from mumu.reproduce.requirements import read_requirements
from mumu_ingestion import RunError, defaults
from mumu_ingestion.journal import STATE_FILE
from mumu_ingestion.rerun import Plan, rerun
from mumu_ingestion.sandbox import (
    Interpreter,
    Workspace,
    bubblewrap_problem,
    describe_interpreter,
    describe_isolation,
)
from mumu_ingestion.session import TimeAndMemoryLimits
from mumu_scoring.common.atomic import write_text
from mumu_scoring.common.errors import MumuError, SubmissionError
from mumu_scoring.common.images import find_images
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.reference.stored import Reference, checked_skip
from mumu_scoring.reproduction.judge import Judgement, judge, without_rerun
from mumu_scoring.reproduction.page import render_verdict
from mumu_scoring.reproduction.reading import DamagedRerun, read_rerun
from mumu_scoring.reproduction.verdict import VERDICT_FILE, Basis, Verdict, fail, review, write_verdict
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import ANNOTATIONS_FILE
from mumu_scoring.submission.columns import Submission
from mumu_scoring.submission.package import submission_digest, unpack
from mumu_scoring.submission.validation import validate_submission

log = logging.getLogger(__name__)

PAGE_FILE = "report.html"
AGREEMENT_FILE = "agreement.jsonl"
RERUN_FOLDER = "rerun"
# Above the limit, so that a package that passes it is still measured, and fails with a figure.
_CAP_OVER_LIMIT = 1.5
_LOCK_FILE = ".lock"
_SCRATCH_PREFIX = ".scratch-"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `mumu reproduce`. Times are in seconds."""

    reference: Reference | None = None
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


def reproduce_submission(
    submission: Path,
    images: Path,
    out: Path,
    options: Options | None = None,
    progress: Progress = no_progress,
) -> Verdict:
    """Rerun, measure and judge a submission. A run that was cut short goes on if `out` is the same."""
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
        if options.reference and options.rules:
            raise MumuError("A reference brings its own rules. Leave out --rules.")
        self.rules = options.reference.rules if options.reference else options.rules or load_rules()
        checked_skip(options.skip)
        if options.sandbox and (problem := bubblewrap_problem()):
            raise MumuError(
                f"This runs a stranger's code, and nothing here can contain it: {problem}. Use Linux with "
                "bubblewrap, or pass --no-sandbox inside a container or a machine that you can throw away."
            )
        self.images = find_images(image_folder)
        self.named_python = describe_interpreter(locate_python(options.python)) if options.python else None

    def run(self) -> Verdict:
        if self.path.is_file() and self.path.suffix.lower() == ".json":
            raise MumuError(f"{self.path} holds only predictions. A rerun needs the whole submission.")
        validation = validate_submission(self.path, rules=self.rules)
        if validation.submission is not None:
            self._match_images(validation.submission)
        digest = submission_digest(self.path)
        with self._claimed_output():
            if validation.submission is None:
                message = f"The submission breaks the rules, so it was not run.\n{validation.report()}"
                judgement = without_rerun(fail("invalid_submission", message))
            else:
                judgement = self._rerun_and_judge(validation.submission, digest)
            verdict = judgement.verdict.stamped(digest, Basis.of(self.rules, self.options.reference))
            self._write(Judgement(verdict, judgement.differences, judgement.by_image))
        return verdict

    def _match_images(self, submission: Submission) -> None:
        submitted = set(submission.image_ids)
        extra = self.images.keys() - submitted
        if len(extra) == len(self.images):
            raise MumuError(
                f"No image in {self.image_folder} is in the submission: it has ids such as "
                f'"{min(submitted)}", and the folder such as "{min(extra)}". '
                "Name the images of the phase that it was made for."
            )
        if extra:
            self.notes.append(f"{len(extra):,} of the images are not in the submission, and were left out.")
        self.images = {image_id: path for image_id, path in self.images.items() if image_id in submitted}
        reference = self.options.reference
        if reference and self.images.keys().isdisjoint(reference.image_ids):
            raise MumuError(
                f"The reference {reference.folder} has none of these images. Name that of their split."
            )

    @contextmanager
    def _claimed_output(self) -> Iterator[None]:
        if self.out.is_relative_to(self.path.resolve()):
            raise MumuError(f"--out must lie outside the submission {self.path}.")
        ours = (self.out / VERDICT_FILE, self.out / RERUN_FOLDER / STATE_FILE)
        leftovers = (_LOCK_FILE, _SCRATCH_PREFIX)
        if self.out.is_file() or (
            not any(path.is_file() for path in ours)
            and any(not path.name.startswith(leftovers) for path in self.out.glob("*"))
        ):
            raise MumuError(f"{self.out} already holds something else. Name another --out.")
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(self.out / _LOCK_FILE, timeout=0):
                stale = [
                    *self.out.glob(f"{_SCRATCH_PREFIX}*"),
                    *([self.out / RERUN_FOLDER] * self.options.restart),
                ]
                for folder in stale:
                    shutil.rmtree(folder, ignore_errors=True)
                yield
        except filelock.Timeout as error:
            raise MumuError(f"Another reproduction is writing to {self.out}. Name another --out.") from error

    def _rerun_and_judge(self, submission: Submission, digest: str) -> Judgement:
        python = str(self.named_python.executable) if self.named_python else None
        folder = self.out / RERUN_FOLDER
        # Beside the output and not in the temporary folder, which is often too small for an environment.
        with tempfile.TemporaryDirectory(
            prefix=_SCRATCH_PREFIX, dir=self.out, ignore_cleanup_errors=True
        ) as root:
            workspace = Workspace(Path(root))
            try:
                unpack(self.path, workspace.package, self.rules)
                interpreter = self.named_python or self._fresh_python(workspace)
            except SubmissionError as error:
                return without_rerun(fail("invalid_submission", str(error)), submission.model_info)
            except InstallError as error:
                return without_rerun(
                    review("environment_failed", str(error)), submission.model_info, self.notes
                )
            log.info(f"Isolation: {describe_isolation(self.options.sandbox)['description']}")
            rerun(
                workspace,
                self._plan(interpreter),
                folder,
                {"submission": digest, "python": python},
                self.progress,
            )
        try:
            record = read_rerun(folder, self.rules)
        except DamagedRerun as error:
            return without_rerun(review("record_damaged", str(error)), submission.model_info, self.notes)
        options = self.options
        return judge(record, submission, self.rules, options.reference, skip=options.skip, notes=self.notes)

    def _fresh_python(self, workspace: Workspace) -> Interpreter:
        try:
            requirements = read_requirements(workspace.package)
        except MumuError as error:
            raise InstallError(str(error).replace(f"{workspace.package}/", "")) from error
        self.notes += requirements.notes
        return build_environment(requirements.lines, workspace.root / "environment")

    def _plan(self, interpreter: Interpreter) -> Plan:
        options = self.options
        cap = options.memory_cap_gb or _CAP_OVER_LIMIT * self.rules.limits.peak_memory_gb
        secrets = [
            self.path,
            self.image_folder,
            self.image_folder.resolve().parent / ANNOTATIONS_FILE,
            self.out,
            *([options.reference.folder] if options.reference else []),
        ]
        return Plan(
            images=self.images,
            interpreter=interpreter,
            sandboxed=options.sandbox,
            limits=TimeAndMemoryLimits(options.load_timeout, options.image_timeout, cap, self.ends_at),
            predictor=options.predictor,
            sample=options.sample,
            seed=options.seed,
            probes=options.probes,
            concealed=secrets,
        )

    def _write(self, judgement: Judgement) -> None:
        (self.out / VERDICT_FILE).unlink(missing_ok=True)
        write_text(self.out / PAGE_FILE, render_verdict(judgement, self.path.resolve().name, self.images))
        rows = ({"image_id": key, **one._asdict()} for key, one in sorted(judgement.by_image.items()))
        write_text(self.out / AGREEMENT_FILE, msgspec.json.Encoder().encode_lines(rows).decode())
        # Last, so that its presence means that the rest belongs to it.
        write_verdict(judgement.verdict, self.out)
