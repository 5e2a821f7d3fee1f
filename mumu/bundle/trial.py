"""Take an upload through a phase as Codabench's worker does: a prediction job, then a scoring job."""

import json
import math
import shutil
import tempfile
import zipfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mumu.bundle.archive import ZIP_ERRORS, open_zip
from mumu.bundle.check import DEFAULT_TIME_LIMIT_S, METADATA_NAMES, is_uuid, require_acceptable
from mumu.bundle.container import Container, Job, python_without_mumu
from mumu.bundle.manifest import (
    Manifest,
    Phase,
    Task,
    entry_name,
    folder_entries,
    program_command,
    read_manifest,
)
from mumu_ingestion.sandbox import bubblewrap_problem
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError, SubmissionError
from mumu_scoring.common.outputs import FolderKind, json_has, write_output
from mumu_scoring.text_rules import normalize_label

TRIAL_FILE = "trial.json"
_SHOWN_FILES = (
    TRIAL_FILE,
    "details.json",
    "detailed_results.html",
    "metadata",
    "scores.json",
    "verdict.json",
)
_TRIAL = FolderKind(
    "trial", lambda folder: _SHOWN_FILES if json_has(folder / TRIAL_FILE, "phase", "jobs") else ()
)


@dataclass
class Trial:
    phase: str
    sandboxed: bool
    jobs: list[Job] = field(default_factory=list)
    scores: dict[str, Any] = field(default_factory=dict)
    """The content of scores.json. With several tasks, each key starts with its task's name."""
    failure: str | None = None
    """Why Codabench would mark the submission as failed, or show it wrongly."""
    exit_status: int = 0
    """0 if it finished, 1 if the upload is at fault, 2 if the bundle or this machine is."""

    def fail(self, reason: str, exit_status: int) -> None:
        self.failure, self.exit_status = reason, exit_status


def try_bundle(
    bundle: Path | str,
    submission: Path | str,
    *,
    phase: str | None = None,
    out: Path | None = None,
    python: Path | None = None,
    no_sandbox: bool = False,
    reworked_worker: bool = False,
) -> Trial:
    """Run a phase (the first by default) on an upload. `out` gets what the platform would show."""
    bundle, submission = Path(bundle), Path(submission)
    if not submission.exists():
        raise MumuError(f"{submission} does not exist.")
    if python is not None and not python.is_file():
        raise MumuError(f"{python} is not a Python executable.")
    with (
        write_output(out, _TRIAL, [bundle, submission, python]) if out else nullcontext() as kept,
        open_zip(bundle) as archive,
        tempfile.TemporaryDirectory(prefix="mumu-try-") as scratch_name,
    ):
        require_acceptable(bundle)
        scratch = Path(scratch_name).resolve()
        manifest = read_manifest(archive)
        chosen = _find_phase(manifest, phase)
        container = Container(
            python.absolute() if python else python_without_mumu(scratch / "python"),
            sandbox=not no_sandbox and bubblewrap_problem() is None,
            time_limit_s=chosen.execution_time_limit or DEFAULT_TIME_LIMIT_S,
        )
        trial = Trial(chosen.name, container.sandbox)
        tasks = [task for task in manifest.tasks if task.index in chosen.tasks]
        shown = scratch / "shown"
        for task in tasks:
            worker = _Worker(
                archive, task, scratch / f"task-{task.index}", container, trial, no_sandbox, reworked_worker
            )
            several = len(tasks) > 1
            output = shown / f"task-{task.index}" if several else shown
            scores = worker.run(submission, output)
            trial.scores |= {f"{task.name}: {key}" if several else key: scores[key] for key in scores}
            if trial.failure is None:
                _check_scores(scores, manifest, trial)
        if kept is not None:
            _keep(trial, shown, kept)
    return trial


def _find_phase(manifest: Manifest, wanted: str | None) -> Phase:
    for phase in manifest.phases:
        if wanted is None or normalize_label(wanted.replace("-", " ")) == normalize_label(
            phase.name.replace("-", " ")
        ):
            return phase
    names = ", ".join(phase.name.lower().replace(" ", "_") for phase in manifest.phases)
    raise MumuError(f'The bundle has no phase "{wanted}". Its phases are: {names}.')


@dataclass(frozen=True)
class _Worker:
    bundle: zipfile.ZipFile
    task: Task
    root: Path
    container: Container
    trial: Trial
    upload_is_trusted: bool
    is_reworked: bool
    """The worker since May 2026 mounts the upload in both jobs, and copies it over the ingestion's output."""

    @property
    def upload(self) -> Path:
        return self.root / ("ingested_program" if self.is_reworked else "upload")

    def run(self, submission: Path, output: Path) -> dict[str, Any]:
        if self.task.key is not None or self.task.ingestion_only_during_scoring:
            raise MumuError("A task that has a `key` or `ingestion_only_during_scoring` cannot be tried.")
        output.mkdir(parents=True)
        predicted = self._predict(submission)
        return self._score(predicted, output) if predicted else {}

    def _predict(self, submission: Path) -> Path | None:
        upload, output = self.upload, self.root / "input" / "res"
        _extract_upload(submission, upload)
        mounts = {"output": output}
        if self.task.input_data:
            mounts["input_data"] = self._unpack(self.task.input_data, self.root / "input_data")
        if self.is_reworked:
            output.mkdir(parents=True)
        elif not any((upload / name).exists() for name in METADATA_NAMES):
            shutil.copytree(upload, output)
        elif command := _command_of(upload):
            output.mkdir(parents=True)
            self._run_upload_code("The upload's own command", command, {**mounts, "program": upload})
        if self.task.ingestion_program:
            program = self._unpack(self.task.ingestion_program, self.root / "ingestion_program")
            output.mkdir(parents=True, exist_ok=True)
            mounts |= {"program": program, "ingested_program": upload}
            self._run_upload_code("Ingestion", _command_of(program) or "", mounts)
        if not output.is_dir():
            self.trial.fail("The upload has a metadata file without a command, so nothing is scored.", 1)
        elif self.trial.failure is None:
            self._write_metadata(output, blame=1)
        return output if self.trial.failure is None else None

    def _run_upload_code(self, name: str, command: str, mounts: dict[str, Path]) -> None:
        if not self.container.sandbox and not self.upload_is_trusted:
            raise MumuError(
                "This would run the upload's own code, and bubblewrap is not there to contain it. "
                "Install bubblewrap, or pass --no-sandbox if you trust the upload."
            )
        # The worker starts the scoring whatever the exit status of this job.
        self._run(name, command, mounts)

    def _run(self, name: str, command: str, mounts: dict[str, Path]) -> Job:
        job = self.container.run(name, _without_variables(command, name == "Ingestion"), mounts)
        self.trial.jobs.append(job)
        if job.exit_status is None:
            self.trial.fail(f"{name} passed the phase's limit of {self.container.time_limit_s:g} s.", 1)
        return job

    def _score(self, predicted: Path, output: Path) -> dict[str, Any]:
        program = self._unpack(self.task.scoring_program or "", self.root / "program")
        mounts = {"program": program, "input": predicted.parent, "output": output}
        if self.is_reworked:
            shutil.copytree(self.upload, predicted, dirs_exist_ok=True)
            mounts["ingested_program"] = self.upload
        if self.task.reference_data:
            self._unpack(self.task.reference_data, predicted.parent / "ref")
        job = self._run("Scoring", _command_of(program) or "", mounts)
        if job.exit_status:
            # Python exits with 1 when it crashes, too, and that is no fault of the upload's.
            rejected = job.exit_status == 1 and "\nTraceback (most recent call last):\n" not in f"\n{job.log}"
            self.trial.fail(
                f"The scoring program exited with status {job.exit_status}.", 1 if rejected else 2
            )
        if job.exit_status != 0:
            return {}
        self._write_metadata(output, blame=2)
        try:
            scores = json.loads((output / "scores.json").read_bytes())
        except (OSError, ValueError):
            scores = None
        if not isinstance(scores, dict):
            self.trial.fail("The scoring program left no readable scores.json.", 2)
            return {}
        return scores

    def _write_metadata(self, output: Path, blame: int) -> None:
        path = output / "metadata"
        if path.exists() or path.is_symlink():
            self.trial.fail("The output holds a file named metadata, which the worker refuses.", blame)
        else:
            keys = ("exitCode", "elapsedTime", "ingestionExitCode", "ingestionElapsedTime")
            path.write_text(yaml.safe_dump(dict.fromkeys(keys)), encoding="utf-8")

    def _unpack(self, path: str, destination: Path) -> Path:
        if is_uuid(path):
            raise MumuError(f"The data set {path} is on Codabench. Try a bundle built without that UUID.")
        if entry_name(path) in self.bundle.namelist():
            with self.bundle.open(entry_name(path)) as inner, zipfile.ZipFile(inner) as zipped:
                zipped.extractall(destination)
        else:
            staging = self.root / "bundle"
            self.bundle.extractall(staging, folder_entries(self.bundle, path).values())
            if not (staging / path).resolve().is_relative_to(staging):
                raise MumuError(f'The bundle names "{path}", which lies outside it.')
            (staging / path).rename(destination)
        return destination


def _extract_upload(submission: Path, destination: Path) -> None:
    if submission.is_dir():
        shutil.copytree(submission, destination)
        return
    try:
        with zipfile.ZipFile(submission) as archive:
            destination.mkdir(parents=True)
            size = sum(entry.file_size for entry in archive.infolist())
            if size > shutil.disk_usage(destination).free:
                raise MumuError(f"{submission} unpacks to {size / 1e9:.1f} GB, more than the disk has free.")
            archive.extractall(destination)
    except ZIP_ERRORS as error:
        raise SubmissionError(
            f"Codabench takes only ZIP files, and cannot unpack {submission}: {error}."
        ) from error


def _command_of(program: Path) -> str | None:
    metadata = next((program / name for name in METADATA_NAMES if (program / name).is_file()), None)
    return program_command(metadata.read_bytes()) if metadata else None


def _without_variables(command: str, ingestion: bool) -> str:
    """The worker replaces these names of CodaLab's."""
    folders = {
        "$input": "input_data" if ingestion else "input",
        "$output": "output",
        "$program": "program",
        "$ingestion_program": "program",
        "$hidden": "input/ref",
        "$submission_program": "ingested_program",
    }
    for variable, folder in folders.items():
        command = command.replace(variable, f"/app/{folder}")
    return command


def _check_scores(scores: dict[str, Any], manifest: Manifest, trial: Trial) -> None:
    def is_number(value: object) -> bool:
        # The platform stores ten digits before the point.
        return type(value) in (int, float) and math.isfinite(value) and abs(value) < 1e10  # type: ignore[arg-type]

    columns = [column for column in manifest.leaderboards[0].columns if not column.computation]
    primary = [column.key for column in columns if column.index == manifest.leaderboards[0].primary_index]
    needed = [*primary, *(column.key for column in columns if column.key in scores)]
    if unusable := [key for key in dict.fromkeys(needed) if not is_number(scores.get(key))]:
        trial.fail(
            f"scores.json has no number for {', '.join(unusable)}. Codabench ranks a missing score first.", 2
        )


def _keep(trial: Trial, shown: Path, folder: Path) -> None:
    shutil.copytree(shown, folder, dirs_exist_ok=True, symlinks=True)
    logs = [{"job": job.name, "exit_status": job.exit_status, "log": job.log} for job in trial.jobs]
    write_json(
        folder / TRIAL_FILE,
        {"format_version": 1, "phase": trial.phase, "failure": trial.failure, "jobs": logs},
    )
