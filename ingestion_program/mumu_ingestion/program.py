"""The ingestion program of the bundle's reproduction phase."""

import argparse
import logging
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mumu_ingestion import defaults
from mumu_ingestion.errors import RunError
from mumu_ingestion.files import IMAGE_SUFFIXES, is_concealed
from mumu_ingestion.predicting import copy_package
from mumu_ingestion.rerun import Plan, rerun
from mumu_ingestion.sandbox import Workspace, bubblewrap_problem, describe_interpreter, describe_isolation
from mumu_ingestion.session import TimeAndMemoryLimits

log = logging.getLogger(__name__)

RERUN_FOLDER = "mumu_rerun"
_IMAGES_BETWEEN_LINES = 50


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Rerun an upload's inference.py inside a worker's container."
    )
    parser.add_argument("input_data", type=Path, help="the images, or a folder with images/")
    parser.add_argument("upload", type=Path, help="the unpacked submission")
    parser.add_argument("output", type=Path)
    parser.add_argument("--deadline", type=float, default=6600, help="seconds for the whole run")
    parser.add_argument(
        "--image-timeout", type=float, default=defaults.IMAGE_SECONDS, help="seconds an image"
    )
    parser.add_argument("--memory-cap-gb", type=float, default=12)
    parser.add_argument("--probes", type=int, default=defaults.PROBES, help="images whose copies are run too")
    return parser


def _find_images(input_data: Path) -> dict[str, Path]:
    folder = input_data / "images" if (input_data / "images").is_dir() else input_data
    paths = (path for path in folder.rglob("*") if not is_concealed(path.relative_to(folder).as_posix()))
    images = {path.stem: path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()}
    if not images:
        raise RunError(f"{input_data} holds no images, so the task's input data is wrong.")
    return images


def _log_progress(stage: str, done: int, total: int) -> None:
    if done == total or (done and done % _IMAGES_BETWEEN_LINES == 0):
        log.info(f"{stage}: {done:,} of {total:,}")


def _ingest(options: argparse.Namespace) -> None:
    ends_at = time.monotonic() + options.deadline
    brought = any(options.upload.glob(f"{RERUN_FOLDER}*"))
    # The worker copies the upload over this output, before or after. So the record needs a name of its own.
    out = options.output.resolve() / (f"{RERUN_FOLDER}-{secrets.token_hex(8)}" if brought else RERUN_FOLDER)
    for copy in options.output.glob(f"{RERUN_FOLDER}*"):
        shutil.rmtree(copy) if copy.is_dir() and not copy.is_symlink() else copy.unlink()
    out.mkdir(parents=True)
    problem = bubblewrap_problem()
    if problem:
        log.info(f"Only the worker's container isolates the upload: {problem}.")
    log.info(f"Isolation: {describe_isolation(problem is None)['description']}")
    plan = Plan(
        images=_find_images(options.input_data),
        interpreter=describe_interpreter(sys.executable),
        sandboxed=problem is None,
        limits=TimeAndMemoryLimits(
            defaults.LOAD_SECONDS, options.image_timeout, options.memory_cap_gb, ends_at
        ),
        probes=options.probes,
        concealed=(options.input_data, options.upload, options.output),
    )
    if not (options.upload / "inference.py").is_file():
        raise RunError("The upload has no inference.py at its root.")
    with tempfile.TemporaryDirectory(prefix="mumu-rerun-", ignore_cleanup_errors=True) as scratch:
        workspace = Workspace(Path(scratch).resolve())
        copy_package(options.upload, workspace.package)
        rerun(workspace, plan, out, {}, _log_progress)


def main(arguments: Sequence[str] | None = None) -> int:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        _ingest(_parser().parse_args(arguments))
    except (RunError, OSError) as error:
        log.error(f"Error: {error}")
        return 2
    except Exception:  # Python would exit with 1, which means "submission rejected".
        log.exception("The ingestion program failed. The submission is not to blame.")
        return 2
    return 0
