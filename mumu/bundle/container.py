"""A stand-in for the worker's container: its folders at /app, a bare environment, and no MUMU to import."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import cache_folder

_KEPT_VARIABLES = (
    "HF_HUB_CACHE",
    "JAVA_HOME",
    "LANG",
    "LD_LIBRARY_PATH",
    "MUMU_JAVA",
    "MUMU_JAVA_TIMEOUT",
    "OMP_NUM_THREADS",
    "SYSTEMROOT",
)
_NOT_MOUNTED = frozenset({"app", "dev", "proc", "run"})
_LOG_BYTES = 100_000


@dataclass(frozen=True)
class Job:
    name: str
    command: str
    exit_status: int | None
    """None if the job passed its time limit."""
    log: str


def python_without_mumu(folder: Path) -> Path:
    """Make an environment that links to every installed package but MUMU's, and return its Python."""
    venv.EnvBuilder(symlinks=os.name != "nt").create(folder)
    paths = sysconfig.get_paths("venv", vars={"base": str(folder), "platbase": str(folder)})
    for source in (Path(entry) for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))):
        for item in source.iterdir() if source.is_dir() else ():
            link = Path(paths["purelib"]) / item.name
            if "mumu" not in item.name.lower() and item.name != "__pycache__" and not link.is_symlink():
                link.symlink_to(item, target_is_directory=item.is_dir())
    return Path(paths["scripts"]) / "python"


@dataclass(frozen=True)
class Container:
    python: Path
    sandbox: bool
    time_limit_s: float

    def run(self, name: str, command: str, mounts: Mapping[str, Path]) -> Job:
        """Run a command without a shell. `mounts` maps names below /app to this machine's folders."""
        try:
            words = shlex.split(command)
        except ValueError as error:
            return Job(name, command, 2, f"The command cannot be split into words: {error}.\n")
        with tempfile.TemporaryDirectory(prefix="mumu-") as home, tempfile.TemporaryFile() as log:
            if self.sandbox:
                words = [*_bubblewrap(mounts, home), *words]
            else:
                words = [_on_this_machine(word, mounts) for word in words]
            try:
                process = subprocess.Popen(
                    words,
                    cwd=mounts["program"],
                    env=self._environment(home),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                raise MumuError(f"Cannot start `{command}`: {error.strerror}.") from error
            status = self._wait(process)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
            return Job(name, command, status, log.read().decode(errors="replace"))

    def _wait(self, process: subprocess.Popen[bytes]) -> int | None:
        try:
            return process.wait(self.time_limit_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # A container takes all its processes with it.
            if hasattr(os, "killpg"):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()

    def _environment(self, home: str) -> dict[str, str]:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ} | {
            "PATH": os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)]),
            "HOME": home,
            "TMPDIR": home,
            "PYTHONUNBUFFERED": "1",
            "MUMU_CACHE": str(cache_folder().absolute()),
            "HF_HOME": str(Path(os.environ.get("HF_HOME") or user_cache / "huggingface").absolute()),
            "HF_HUB_OFFLINE": "1",
        }


def _on_this_machine(word: str, mounts: Mapping[str, Path]) -> str:
    for name in sorted(mounts, key=len, reverse=True):
        word = word.replace(f"/app/{name}", str(mounts[name]))
    return word


def _bubblewrap(mounts: Mapping[str, Path], home: str) -> list[str]:
    """This machine's files stand in for the image's. They are read-only, and there is no network."""
    words = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    for top in sorted(Path("/").iterdir()):
        if top.is_symlink():
            words += ["--symlink", str(top.readlink()), str(top)]
        elif top.is_dir() and top.name not in _NOT_MOUNTED:
            words += ["--ro-bind-try", str(top), str(top)]
    words += ["--proc", "/proc", "--dev", "/dev", "--bind", home, home]
    for name, folder in mounts.items():
        words += ["--bind", str(folder), f"/app/{name}"]
    return [*words, "--chdir", "/app/program", "--"]
