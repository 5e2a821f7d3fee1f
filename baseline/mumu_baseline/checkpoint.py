"""A checkpoint: the one stored form of a trained model. It is the `model/` of a run and of a submission.

It holds the weights, the tokenizer, config.yaml and training.json, and no path. Opening one needs no torch.
"""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mumu_baseline import migrate, runtime
from mumu_baseline.config import Config
from mumu_baseline.runs import (
    MODEL_FOLDER,
    OUTPUTS,
    PACKAGE_MARKER,
    PROVENANCE_FILE,
    RUN_FILE,
    RUN_FORMAT,
    RUNTIME_NAME,
    Provenance,
    Run,
    RunInfo,
    read_provenance,
)
from mumu_baseline.runtime.settings import GRAPHS_FILE, SETTINGS_FILE, Settings
from mumu_baseline.starter import STARTER, starter_folder
from mumu_scoring import text_rules
from mumu_scoring.common import plurals
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import walk_files
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.project_files import project_file
from mumu_scoring.common.textfiles import check_format_version, convert, read_json, read_yaml
from mumu_scoring.rules import Rules, load_rules, rules_with
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.package import open_package, unpack

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    """A run, a checkpoint's own folder, an export, or a submission's folder or ZIP."""
    run: Run | None = None

    @cached_property
    def _root(self) -> Path:
        if self.path.is_dir():
            return self.path
        unpack(self.path, folder := self._temporary_folder(), load_rules())
        return folder

    @cached_property
    def _stored(self) -> Path:
        return self._root if (self._root / PROVENANCE_FILE).is_file() else self._root / MODEL_FOLDER

    @property
    def _is_version_1(self) -> bool:
        return (
            self.run.info.format_version == 1 if self.run else not (self._stored / PROVENANCE_FILE).is_file()
        )

    def _temporary_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="mumu-checkpoint-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    @cached_property
    def folder(self) -> Path:
        """In today's format. For a ZIP or an older model it is a copy, which lasts as long as this object."""
        if not self._is_version_1:
            return self._stored
        folder = self._temporary_folder()
        if self.run:
            migrate.convert_run(self.run, folder)
        else:
            migrate.convert_package(self._root, folder)
        self.provenance.save(folder)
        return folder

    @cached_property
    def provenance(self) -> Provenance:
        if not self._is_version_1:
            return read_provenance(self._stored)
        return migrate.run_provenance(self.run) if self.run else migrate.package_provenance(self._root)

    @cached_property
    def settings(self) -> Settings:
        return convert(read_yaml(self.folder / SETTINGS_FILE), Settings, f"{SETTINGS_FILE} of {self.path}")

    @property
    def rules(self) -> Rules:
        return rules_with(self.provenance.rules, self.path)

    @cached_property
    def config(self) -> Config | None:
        """None for a package that did not record it."""
        if self.run or self.provenance.config is None:
            return self.run.config if self.run else None
        return convert(self.provenance.config, Config, f"{PROVENANCE_FILE} of {self.path}")

    @property
    def is_onnx(self) -> bool:
        return (self._stored / GRAPHS_FILE).is_file()

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the weights or the settings do."""
        if self.run and self._is_version_1:
            return migrate.run_fingerprint(self.run)
        return fingerprint(self._stored if self.path.is_dir() else self.path)


def load_run(folder: Path | str) -> Run:
    folder = Path(folder)
    path = folder / RUN_FILE
    if not path.is_file():
        raise MumuError(f"{folder} is not a run: it has no {RUN_FILE}. `mumu train` makes one.")
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format_version(version, RUN_FORMAT, folder)
    return Run(folder, convert(migrate.upgrade_run_info(content) if version == 1 else content, RunInfo, path))


def latest_run(*, finished: bool = True) -> Run:
    """The newest finished run under outputs/, or the newest unfinished one."""
    files = [path for pattern in ("*", "*/*") for path in OUTPUTS.glob(f"{pattern}/{RUN_FILE}")]
    for path in sorted(files, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        try:
            run = load_run(path.parent)
        except MumuError:
            continue  # Other tools write files of this name too.
        if run.info.finished == finished and not any(part.startswith(".") for part in path.parts):
            return run
    advice = "Train one with `mumu train`, or name one with --run." if finished else "Name it with --out."
    raise MumuError(f"There is no {'finished' if finished else 'unfinished'} run under {OUTPUTS}/. {advice}")


def model_path(name: Path | str) -> Path:
    """The folder of `starter` for that name, unless a model of the user's own is there."""
    path = Path(name)
    markers = RUN_FILE, PROVENANCE_FILE, MODEL_FOLDER, "inference.py"
    is_starter = path == Path(STARTER) and not any((path / marker).exists() for marker in markers)
    return starter_folder() if is_starter else path


def open_checkpoint(path: Path | str) -> Checkpoint:
    """Find the model in a run, an export, a submission's folder or its ZIP. No code in them ever runs."""
    path = model_path(path)
    if (path / RUN_FILE).is_file():
        run = load_run(path)
        if not (path / (migrate.WEIGHTS_FILE if run.info.format_version == 1 else MODEL_FOLDER)).exists():
            raise MumuError(f"{path} has no weights yet. Resume it with: mumu train --resume --out {path}")
        if not run.info.finished:
            logger.warning("%s is not finished. Taking its best step so far.", path)
        return Checkpoint(path, run)
    if any((folder / PROVENANCE_FILE).is_file() for folder in (path, path / MODEL_FOLDER)) or is_own_package(
        path
    ):
        return Checkpoint(path)
    raise MumuError(
        f"{path} is neither a run nor a package of the baseline. `mumu train` makes a run. "
        "A model of your own is packed by the starting kit's make_submission.py."
        if path.exists()
        else f"There is no model at {path}. Name {STARTER}, a run, or a submission's folder or ZIP."
    )


@contextmanager
def _listed(path: Path) -> Iterator[Any]:
    with open_package(path, load_rules().upload, Findings()) as package:
        yield package


def is_own_package(path: Path) -> bool:
    """Whether a folder or ZIP is a package of the baseline, whose weights MUMU's own code can load."""
    if not (path.is_dir() or (path.is_file() and path.suffix.lower() == ".zip")):
        return False
    if path.is_dir() and not (path / PACKAGE_MARKER).is_file():
        return False
    with _listed(path) as package:
        return {PACKAGE_MARKER, f"{MODEL_FOLDER}/{SETTINGS_FILE}"} <= package.files.keys()


def has_own_code(path: Path) -> bool:
    """Whether a package's code is this MUMU's or a release's, so that ours answers as it would."""
    if not is_own_package(path):
        return False
    with _listed(path) as package:
        names = [name for name in package.files if name.endswith(".py")]
        code = {name: package.read(name).replace(b"\r\n", b"\n") for name in names}
    current = {name: source.read_bytes().replace(b"\r\n", b"\n") for name, source in package_code().items()}
    return code.items() <= current.items() or migrate.is_released_code(code)


def package_code(*, onnx: bool | None = None) -> dict[str, Path]:
    """The source of each Python file of a package: a torch package, an ONNX one, or by default either."""
    folder = Path(runtime.__file__).parent
    files = {name: folder / name for name in walk_files(folder)}
    # These two stand for the scorer's own modules.
    files |= {"text_rules.py": Path(text_rules.__file__), "plurals.py": Path(plurals.__file__)}
    left_out = {None: (), True: ("models/",), False: ("onnx_model.py",)}[onnx]
    code = {f"{RUNTIME_NAME}/{name}": path for name, path in files.items() if not name.startswith(left_out)}
    return code | {"inference.py": project_file("baseline/inference.py")}
