"""What a team's code can reach: its package, one image at a time, a Python, and nothing else."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mumu_ingestion.errors import RunError
from mumu_ingestion.session import BOOT_SCRIPT, Launch

_KEPT_VARIABLES = (
    "CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "MKL_NUM_THREADS", "OMP_NUM_THREADS",
    "SYSTEMROOT",
)  # fmt: skip
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys", "/nix/store")
_SYSTEM_FILES = ("alternatives", "fonts", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime")
# Container images keep the project, and so its labels, here.
_PROJECT_FOLDERS = (Path("/usr/src"), Path("/usr/local/src"))
# An environment's folder can be a project's folder too, so only these parts of it are shown.
_PREFIX_PARTS = ("bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg", "share")
_DEVICES = Path("/dev")
_GPU_DEVICES = ("nvidia*", "dxg")
_START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
_APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_APPARMOR_REMEDY = (
    "AppArmor denies it user namespaces, as on Ubuntu 24.04. To allow them for bubblewrap alone, run "
    "`echo 'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' "
    "| sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap`"
)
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
    parts = filter(Path.exists, (Path(prefix, name) for prefix in prefixes for name in _PREFIX_PARTS))
    folders = {*parts, *sites, *(folder for folder in linked if folder.name in _SITE_FOLDERS)}
    folders |= {folder.resolve() for folder in folders}
    return Interpreter(Path(executable), version, tuple(sorted(folders)), user_base)


def bubblewrap_problem() -> str | None:
    """Why bubblewrap cannot be used here and how to fix that, or None if it can."""
    if sys.platform != "linux":
        return "bubblewrap runs on Linux only"
    if shutil.which("bwrap") is None:
        return "bubblewrap is not installed. Install it, as with `sudo apt install bubblewrap`"
    trial = ["bwrap", *_NAMESPACES, *_system_mounts(), "--proc", "/proc", "--dev", "/dev", "true"]
    done = subprocess.run(trial, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return None
    is_apparmor = _APPARMOR_SWITCH.exists() and _APPARMOR_SWITCH.read_text().strip() == "1"
    remedy = _APPARMOR_REMEDY if is_apparmor else "It needs user namespaces, which most containers deny"
    return f"this system refuses bubblewrap ({done.stderr.strip()[:200]}). {remedy}"


def require_sandbox() -> None:
    if problem := bubblewrap_problem():
        raise RunError(
            f"This would run the package's own code, and there is no sandbox for it: {problem}.\n"
            "Only if you trust that code, or can throw this machine away, pass --no-sandbox."
        )


@cache
def _gpu_devices() -> list[Path]:
    """After a boot, the first CUDA program creates /dev/nvidia-uvm, with rights that the sandbox denies."""
    if not (_DEVICES / "nvidia-uvm").exists():
        with suppress(subprocess.TimeoutExpired):
            subprocess.run([sys.executable, "-IS", "-c", _START_CUDA], capture_output=True, timeout=120)
    return [path for name in _GPU_DEVICES for path in _DEVICES.glob(name)]


def describe_isolation(sandboxed: bool) -> dict[str, str]:
    """The isolation in force, as a name and in words."""
    if sandboxed:
        files = "no files but the package, the image, Python and the system's libraries"
        words = f"Bubblewrap, with no network, a bare environment, and {files}."
        return {"kind": "bubblewrap", "description": words}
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
    def bytecode(self) -> Path:
        return self.root / "bytecode"


def prepare_launch(
    interpreter: Interpreter, workspace: Workspace, *, sandboxed: bool, concealed: Sequence[Path] = ()
) -> Launch:
    """The launch of one process. `concealed` paths stay hidden even inside a folder that Python needs."""
    # New for each process: a link that one left where the next has a mount would lead out of the sandbox.
    private = Path(tempfile.mkdtemp(prefix="process-", dir=workspace.root))
    for folder in (workspace.bytecode, *(private / name for name in ("home", "tmp", "shm"))):
        folder.mkdir(exist_ok=True)
    command = [str(interpreter.executable), str(BOOT_SCRIPT)]
    if sandboxed:
        command = [*_bubblewrap(interpreter, workspace, private, concealed), *command]
    variables = _environment(interpreter, private / "home", Path("/tmp") if sandboxed else private / "tmp")
    if interpreter.needs_bytecode_cache:
        variables["PYTHONPYCACHEPREFIX"] = str(workspace.bytecode)
    return Launch(command, variables)


def _environment(interpreter: Interpreter, home: Path, temporary: Path) -> dict[str, str]:
    variables = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    variables |= dict.fromkeys(("HOME", "USERPROFILE"), str(home))
    variables |= dict.fromkeys(("TMPDIR", "TEMP"), str(temporary))
    variables |= dict.fromkeys(("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "PYTHONUNBUFFERED"), "1")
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


def _bubblewrap(
    interpreter: Interpreter, workspace: Workspace, private: Path, concealed: Sequence[Path]
) -> list[str]:
    system = list(map(Path, _SYSTEM_FOLDERS))
    needed = {*interpreter.folders, *_link_targets(interpreter.executable), BOOT_SCRIPT.parent}
    secrets = {path.resolve() for path in (*concealed, workspace.root, *_PROJECT_FOLDERS) if path.exists()}
    masks = {path for path in secrets - needed if _inside(path, [*system, *needed])}
    readable = [
        path for path in needed if _inside(path, masks) or not _inside(path, [*system, *needed - {path}])
    ]
    mounts = {path: ["--ro-bind", str(path)] for path in (*readable, workspace.inbox)}
    mounts |= {path: ["--tmpfs"] if path.is_dir() else ["--ro-bind", os.devnull] for path in masks}
    mounts |= {
        path: ["--bind", str(path)] for path in (workspace.package, workspace.bytecode, private / "home")
    }
    # On disk, because memory behind a tmpfs would escape the memory cap.
    mounts |= {path: ["--bind", str(private / path.name)] for path in (Path("/tmp"), Path("/dev/shm"))}
    mounts |= {path: ["--dev-bind", str(path)] for path in _gpu_devices()}
    words = [
        shutil.which("bwrap") or "bwrap",
        *_NAMESPACES,
        *_system_mounts(),
        "--proc",
        "/proc",
        "--dev",
        "/dev",
    ]
    for target in sorted(mounts, key=lambda path: len(path.parts)):
        words += [*mounts[target], str(target)]
    for target in (*filter(Path.is_dir, masks), Path("/dev"), Path("/")):
        words += ["--remount-ro", str(target)]
    return [*words, "--chdir", str(workspace.package), "--"]


def _inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _link_targets(path: Path) -> list[Path]:
    """Each file on the way from a virtual environment's python to the real one."""
    chain = [path]
    while chain[-1].is_symlink():
        chain.append(Path(os.path.normpath(chain[-1].parent / chain[-1].readlink())))
    return chain
