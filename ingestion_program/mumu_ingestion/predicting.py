"""Running a package folder on a few images, for `mumu predict`, `evaluate` and `profile`."""

import os
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mumu_ingestion.driver import Driver, Halted
from mumu_ingestion.errors import PredictorError, RunError
from mumu_ingestion.files import is_litter
from mumu_ingestion.sandbox import Workspace, describe_interpreter, prepare_launch, require_sandbox
from mumu_ingestion.session import BOOT_SCRIPT, Launch, TimeAndMemoryLimits


def predict_package(
    package: Path, images: Iterable[Path], *, sandbox: bool = True
) -> Generator[Any, None, None]:
    """Yield what predict() returns for each image, unchecked, or the PredictorError that it ended in.

    Raises RunError if there is no sandbox, and PredictorError if the predictor cannot be loaded.
    """
    with open_driver(package, sandbox=sandbox) as driver:
        for image in images:
            outcome = driver.answer(image)
            yield PredictorError(**outcome["error"]) if "error" in outcome else outcome["answer"]


@contextmanager
def open_driver(
    package: Path, *, sandbox: bool, python: Path | str | None = None, predictor: str | None = None
) -> Iterator[Driver]:
    """In the sandbox, a copy of the package runs. Otherwise it runs in place, with the user's environment."""
    if not (package / "inference.py").is_file():
        raise RunError(f"{package} has no inference.py.")
    if sandbox:
        require_sandbox()
    with tempfile.TemporaryDirectory(prefix="mumu-package-", ignore_cleanup_errors=True) as scratch:
        workspace, python = Workspace(Path(scratch).resolve()), python or sys.executable
        if sandbox:
            copy_package(package, workspace.package)
            interpreter = describe_interpreter(python)
            launch = partial(prepare_launch, interpreter, workspace, sandboxed=True, concealed=[package])
        else:
            # A rerun has neither the hub nor its cache, so a package that needs them should fail now.
            offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": scratch, "PYTHONDONTWRITEBYTECODE": "1"}
            launch = partial(Launch, [str(python), str(BOOT_SCRIPT)], {**os.environ, **offline})
        folder = workspace.package if sandbox else package.resolve()
        try:
            with closing(Driver(launch, folder, workspace.inbox, TimeAndMemoryLimits(), predictor)) as driver:
                yield driver
        except Halted as halted:
            error = halted.error
            message = f"The predictor could not be loaded: {error.message}"
            if sandbox:
                message += "\nIt ran in the sandbox, without the network, your files and editable installs."
            raise PredictorError(error.kind, message, error.where) from error


def copy_package(source: Path, destination: Path) -> None:
    """Leave out litter, as unpacking a ZIP does, and links that could lead to any of the user's files."""
    root = source.resolve()

    def is_left_out(path: Path) -> bool:
        is_own_file = path.is_file() and path.resolve().is_relative_to(root)
        return is_litter(path.name) or not (is_own_file or (path.is_dir() and not path.is_symlink()))

    shutil.copytree(
        root,
        destination,
        ignore=lambda folder, names: [name for name in names if is_left_out(Path(folder, name))],
        copy_function=shutil.copyfile,
    )
