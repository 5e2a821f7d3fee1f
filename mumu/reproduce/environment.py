"""A fresh Python environment for a team's package."""

import importlib.util
import logging
import re
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mumu_ingestion.sandbox import Interpreter, describe_interpreter
from mumu_scoring.common.errors import MumuError

log = logging.getLogger(__name__)

_INSTALL_SECONDS = 3600
_OWN_ENVIRONMENT = "Make an environment for this package yourself, and name it with --python."


class InstallError(MumuError):
    """The requirements could not be installed. The cause may be the team's pins, or this machine's index."""


def locate_python(python: Path | str) -> Path:
    """A Python from its path, its environment's folder, or its name on the PATH."""
    path = Path(python).absolute()
    inside = [
        path / name for name in ("bin/python", "Scripts/python.exe", "python.exe") if (path / name).is_file()
    ]
    return inside[0] if inside else Path(shutil.which(python) or path).absolute()


def build_environment(requirements: Sequence[str], folder: Path) -> tuple[Interpreter, list[str]]:
    """Install wheels only, since building from source would run a stranger's code outside the sandbox.

    Also returns the requirements that have no wheel here. A freeze is full of packages that no model needs.
    """
    builder = venv.EnvBuilder(symlinks=sys.platform != "win32")
    builder.create(folder)
    python = builder.ensure_directories(folder).env_exe
    # Now, since a wheel can bring a .pth file, which runs whenever this Python starts.
    interpreter = describe_interpreter(python)
    if not requirements:
        return interpreter, []
    uv = _find_uv()
    if uv is None and importlib.util.find_spec("pip") is None:
        raise MumuError(
            f"Building an environment needs uv or pip. Install one of them. Or: {_OWN_ENVIRONMENT}"
        )
    installer = [uv, "pip", "install", "--python", python] if uv else [*_pip(python), "install"]
    log.info(f"Installing {len(requirements)} requirements with {'uv' if uv else 'pip'}.")
    missing: list[str] = []
    if failure := _install(installer, requirements, folder):
        # After a fault of the network, each further try would fail too, and slowly.
        is_unsolvable = re.search("No solution found|No matching distribution|ResolutionImpossible", failure)
        missing = _without_wheels(installer, requirements, folder) if is_unsolvable else []
        if 0 < len(missing) < len(requirements):
            failure = _install(installer, [line for line in requirements if line not in missing], folder)
    if failure:
        version = f"Python {sys.version_info.major}.{sys.version_info.minor}"
        raise InstallError(
            f"The requirements cannot be installed as wheels for {version}. {_OWN_ENVIRONMENT}\n"
            + failure[-1500:]
        )
    return replace(interpreter, needs_bytecode_cache=uv is not None), missing


def _without_wheels(installer: list[str], requirements: Sequence[str], folder: Path) -> list[str]:
    """Those that lack one, or need a package that does. They are found by halving, since they are few."""
    if not _install([*installer, "--dry-run"], requirements, folder):
        return []
    if len(requirements) == 1:
        return list(requirements)
    halves = requirements[: len(requirements) // 2], requirements[len(requirements) // 2 :]
    return [line for half in halves for line in _without_wheels(installer, half, folder)]


def _pip(python: str) -> list[str]:
    return [sys.executable, "-m", "pip", "--python", python, "--no-input", "--disable-pip-version-check"]


def _find_uv() -> str | None:
    return shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")


def _install(installer: list[str], requirements: Sequence[str], folder: Path) -> str | None:
    """What the installer said, if it failed."""
    listing = folder / "requirements.txt"
    listing.write_text("\n".join(requirements) + "\n", encoding="utf-8")
    command = [*installer, "--only-binary", ":all:", "--requirement", str(listing)]
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_INSTALL_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise InstallError(f"Installing took over {_INSTALL_SECONDS} s. {_OWN_ENVIRONMENT}") from error
    if not done.returncode:
        return None
    return done.stderr.decode(errors="replace").strip() or f"It ended with status {done.returncode}."
