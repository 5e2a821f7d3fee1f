"""Fetching onnxruntime-web once, so that a finished page loads nothing from another host."""

import logging
import shutil
import subprocess
import tarfile
from pathlib import Path

from mumu_scoring.common.atomic import scratch_folder
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.project_files import cache_folder

logger = logging.getLogger(__name__)

_VERSION = "1.31.1"
_SHA256 = "bdccdb9fbb9ab537247c0c734e9b1d2b1b338b4f2a09faa58f0dc1cfa27c312c"
_PACK = ("pack", f"onnxruntime-web@{_VERSION}")
_TIMEOUT_S = 600
# Some servers give .mjs a type that browsers refuse to run.
_FILES = {"ort.wasm.bundle.min.mjs": "ort.js", "ort-wasm-simd-threaded.wasm": "ort-wasm-simd-threaded.wasm"}


def web_runtime_archive() -> Path:
    """The npm package, from the cache. It is downloaded if it is not there, or damaged."""
    archive = cache_folder() / "web" / f"onnxruntime-web-{_VERSION}.tgz"
    if archive.is_file() and file_digest(archive) == _SHA256:
        return archive
    try:
        _download(archive)
    except (OSError, subprocess.SubprocessError, MumuError) as error:
        raise MumuError(
            f"The page needs onnxruntime-web {_VERSION}, which could not be downloaded: {error}\n"
            f"Run `npm {' '.join(_PACK)}` on any machine, and put the file at {archive}."
        ) from error
    return archive


def _download(archive: Path) -> None:
    if not (npm := shutil.which("npm")):
        raise MumuError("`npm` is not installed. It comes with Node.js.")
    logger.info("Downloading onnxruntime-web %s (35 MB) into %s.", _VERSION, archive.parent)
    with scratch_folder(archive) as scratch:
        command = [npm, *_PACK, "--loglevel=error", "--fetch-retries=0"]
        done = subprocess.run(
            command, cwd=scratch, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S
        )
        if done.returncode:
            raise MumuError(" ".join(done.stderr.split())[:300])
        if file_digest(scratch / archive.name) != _SHA256:
            raise MumuError(f"the SHA-256 of what npm gave is not {_SHA256}.")
        (scratch / archive.name).replace(archive)


def unpack_web_runtime(archive: Path, folder: Path) -> None:
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            name = _FILES.get(member.name.removeprefix("package/dist/"))
            if name and (content := members.extractfile(member)):
                (folder / name).write_bytes(content.read())
