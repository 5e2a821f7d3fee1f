"""What a team's code can reach: its package, one image at a time, a Python, and nothing else."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mumu_ingestion.errors import RunError
from mumu_ingestion.session import BOOT_SCRIPT, Launch

_KEPT_VARIABLES = (
    "CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "MKL_NUM_THREADS", "OMP_NUM_THREADS",
    "SYSTEMROOT",
)  # fmt: skip
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys", "/nix/store")
_SYSTEM_FILES = ("alternatives", "fonts", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime")
_NAMESPACES = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
_SITE_FOLDERS = ("site-packages", "dist-packages")
_DESCRIBE = (
    "import json, platform, site, sys; print(); print(json.dumps([sys.executable, platform.python_version(), "
    "[sys.prefix, sys.base_prefix], sys.path, site.getuserbase()]))"
)


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    version: str
    folders: tuple[Path, ...]
    """Where it and its packages are. The sources of editable installs are not among them."""
    user_base: str
    needs_bytecode_cache: bool = False


def describe_interpreter(python: Path | str) -> Interpreter:
    """Ask a Python where it lives. This runs its .pth files, so it must hold nothing of a team's yet."""
    try:
        done = subprocess.run([str(python), "-E", "-c", _DESCRIBE], capture_output=True, timeout=120, cwd="/")
        executable, version, prefixes, search_path, user_base = json.loads(done.stdout.splitlines()[-1])
    except OSError as error:
        raise RunError(
            f"Cannot start {python}: {error.strerror}. Name an environment's bin/python."
        ) from error
    except (ValueError, TypeError, IndexError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{python} is not a working Python. Name an environment's bin/python.") from error
    if tuple(map(int, version.split(".")[:2])) < (3, 8):
        raise RunError(f"{python} is Python {version}. The runner needs 3.8 or later.")
    sites = [Path(entry) for entry in search_path if entry.endswith(_SITE_FOLDERS) and Path(entry).is_dir()]
    linked = {item.resolve().parent for site in sites for item in site.iterdir() if item.is_symlink()}
    folders = {*map(Path, prefixes), *sites, *(folder for folder in linked if folder.name in _SITE_FOLDERS)}
    folders |= {folder.resolve() for folder in folders}
    return Interpreter(Path(executable), version, tuple(sorted(folders - {Path("/")})), user_base)


def bubblewrap_problem() -> str | None:
    """Why bubblewrap cannot be used here, or None if it can."""
    if sys.platform != "linux":
        return "bubblewrap runs on Linux only"
    if shutil.which("bwrap") is None:
        return "bubblewrap is not installed"
    trial = ["bwrap", *_NAMESPACES, *_system_mounts(), "--proc", "/proc", "--dev", "/dev", "true"]
    done = subprocess.run(trial, capture_output=True, text=True, errors="replace")
    return f"this system refuses bubblewrap ({done.stderr.strip()[:200]})" if done.returncode else None


def describe_isolation(sandboxed: bool) -> dict[str, str]:
    """The isolation in force, as a name and in words."""
    if sandboxed:
        words = "Bubblewrap: no network, a bare environment, and no files but the package, the image, Python "
        return {"kind": "bubblewrap", "description": words + "and the system's libraries."}
    try:
        offline = all(name.startswith("lo") for _, name in socket.if_nameindex())
    except OSError:
        offline = False
    network = "There was no network interface but loopback" if offline else "The network was not denied"
    words = "None of MUMU's own, apart from a bare environment: the code could read what the runner could."
    return {"kind": "none", "description": f"{words} {network}."}


@dataclass(frozen=True)
class Workspace:
    """A scratch folder with the parts that a team's code sees."""

    root: Path

    @property
    def package(self) -> Path:
        return self.root / "package"

    @property
    def inbox(self) -> Path:
        """Holds the image being predicted. The images' own folder may hold their labels."""
        return self.root / "images"

    @property
    def home(self) -> Path:
        return self.root / "home"


def prepare_launch(
    interpreter: Interpreter, workspace: Workspace, *, sandboxed: bool, concealed: Sequence[Path] = ()
) -> Launch:
    """`concealed` paths stay out of sight even if they lie inside a folder that Python needs."""
    for folder in (workspace.inbox, workspace.home / "tmp", workspace.home / "shm"):
        folder.mkdir(parents=True, exist_ok=True)
    command = [str(interpreter.executable), str(BOOT_SCRIPT)]
    if sandboxed:
        command = [*_bubblewrap(interpreter, workspace, concealed), *command]
    return Launch(command, _environment(interpreter, workspace))


def _environment(interpreter: Interpreter, workspace: Workspace) -> dict[str, str]:
    variables = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    variables |= dict.fromkeys(("HOME", "USERPROFILE"), str(workspace.home))
    variables |= dict.fromkeys(("TMPDIR", "TEMP"), str(workspace.home / "tmp"))
    variables |= dict.fromkeys(("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "PYTHONUNBUFFERED"), "1")
    if interpreter.needs_bytecode_cache:
        variables["PYTHONPYCACHEPREFIX"] = str(workspace.home / "bytecode")
    return variables | {
        "PATH": os.pathsep.join([str(interpreter.executable.parent), os.defpath]),
        "LANG": "C.UTF-8",
        "USER": "predictor",
        "USERNAME": "predictor",
        "PYTHONHASHSEED": "0",
        "PYTHONUSERBASE": interpreter.user_base,
    }


def _system_mounts() -> list[str]:
    words = []
    for path in map(Path, (*_SYSTEM_FOLDERS, *(f"/etc/{name}" for name in _SYSTEM_FILES))):
        if path.is_symlink() and path.parent == Path("/"):
            words += ["--symlink", str(path.readlink()), str(path)]
        elif path.exists():
            words += ["--ro-bind", str(path), str(path)]
    return words


def _bubblewrap(interpreter: Interpreter, workspace: Workspace, concealed: Sequence[Path]) -> list[str]:
    system = list(map(Path, _SYSTEM_FOLDERS))
    wanted = {*interpreter.folders, *_link_targets(interpreter.executable), BOOT_SCRIPT.parent}
    mounts = [(path, "--ro-bind", path) for path in wanted if not _inside(path, [*system, *wanted - {path}])]
    mounts += [(workspace.inbox, "--ro-bind", workspace.inbox)]
    mounts += [(path, "--bind", path) for path in (workspace.package, workspace.home)]
    # On disk, because memory behind a tmpfs would escape the memory cap.
    mounts += [
        (Path("/tmp"), "--bind", workspace.home / "tmp"),
        (Path("/dev/shm"), "--bind", workspace.home / "shm"),
    ]
    empty = workspace.root / "empty"
    empty.mkdir(exist_ok=True)
    for path in {path.resolve() for path in (*concealed, workspace.root) if path.exists()}:
        if _inside(path, [*system, *wanted]):
            # Writable, so that what is needed below it can be mounted again.
            mounts.append((path, "--bind", empty) if path.is_dir() else (path, "--ro-bind", Path(os.devnull)))
            mounts += [
                (inner, "--ro-bind", inner) for inner in wanted if inner != path and _inside(inner, [path])
            ]
    words = ["bwrap", *_NAMESPACES, *_system_mounts(), "--proc", "/proc", "--dev", "/dev"]
    for device in (*Path("/dev").glob("nvidia*"), *Path("/dev").glob("dxg")):
        words += ["--dev-bind", str(device), str(device)]
    for target, option, source in sorted(mounts, key=lambda mount: len(mount[0].parts)):
        words += [option, str(source), str(target)]
    words[0] = shutil.which("bwrap") or "bwrap"
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(workspace.package), "--"]


def _inside(path: Path, folders: Sequence[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _link_targets(path: Path) -> list[Path]:
    """Each file on the way from a virtual environment's python to the real one."""
    chain = [path]
    while chain[-1].is_symlink():
        chain.append(Path(os.path.normpath(chain[-1].parent / chain[-1].readlink())))
    return chain
