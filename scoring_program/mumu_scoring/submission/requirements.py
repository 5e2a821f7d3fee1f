"""Reading a stranger's requirements.txt. Installing has no sandbox, so only package names get through."""

import posixpath
import re
from dataclasses import dataclass, field
from json import detect_encoding

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from mumu_scoring.submission.findings import Findings, quoted
from mumu_scoring.submission.package import MB, Package

REQUIREMENTS_FILE = "requirements.txt"

_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(.+)")
_ARCHIVE = re.compile(r"\.(whl|zip|tar|t?gz|tbz|bz2|txz|tlz|xz|lz|lzma|zst)$", re.IGNORECASE)
# pip looks for options, paths and variables anywhere in a line, in a marker's text too.
_MORE_THAN_A_NAME = re.compile(r" -|[/\\:$]")
# `conda list --export` gives name=version=build, and `conda list` gives columns.
_CONDA_LINE = re.compile(
    r"(?:[\w/-]+::)?(?P<name>\w[\w.-]*)(?P<gap>[= ])(?P<version>\d[\w.*+!]*)"
    r"(?:(?P=gap)(?P<build>[\w.*+]+)(?: [\w/-]+)?)?"
)
_PYTHON_BUILD = re.compile(r"py(pi|h|_|\d)")
_CONDA_ONLY = frozenset({"python", "cudatoolkit", "cudnn", "cpuonly", "pytorch-cuda"})
_PYPI_NAMES = {
    **dict.fromkeys(("pytorch", "pytorch-cpu", "pytorch-gpu"), "torch"),
    **dict.fromkeys(("opencv", "py-opencv"), "opencv-python-headless"),
    "brotli-python": "brotli",
    "matplotlib-base": "matplotlib",
    "msgpack-python": "msgpack",
    "numpy-base": "numpy",
    "torchtriton": "triton",
}
# Each build of torch pins these itself. Another build's pins conflict with it, or overwrite its libraries.
_TORCH_DEPENDENCY = re.compile(
    r"nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|cufile|curand|cusolver|cusparse(lt)?|nccl|nvjitlink"
    r"|nvshmem|nvtx)(-cu\d+)?|cuda-(bindings|toolkit)|(pytorch-)?triton(-rocm|-windows|-xpu)?"
)
_MAX_BYTES = MB


@dataclass
class Requirements:
    lines: list[str] = field(default_factory=list)
    """As pip takes them."""
    left_out: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)


def read_requirements(package: Package) -> Requirements:
    requirements, names, room = Requirements(), [REQUIREMENTS_FILE], _MAX_BYTES
    for name in names:
        if (room := room - package.size(name)) < 0:
            requirements.left_out.append(f"all of {quoted(name)}, which is too large")
            break
        content = package.read(name)
        text = content.decode(detect_encoding(content), "replace").replace("\ufeff", "")
        for written in re.sub(r"\\\r?\n", " ", text).splitlines():
            line = " ".join(re.sub(r"(^|\s)#.*|\s--hash[ =]\S+", "", written).split())
            include = _INCLUDE.fullmatch(line)
            path = posixpath.join(posixpath.dirname(name), include[1].replace("\\", "/")) if include else ""
            if (inner := posixpath.normpath(path)) in package.files:
                names += [] if inner in names else [inner]
            elif line:
                _take(line, requirements)
    requirements.lines = list(dict.fromkeys(requirements.lines))
    _leave_dependencies_to_torch(requirements)
    return requirements


def check_requirements(package: Package, findings: Findings) -> None:
    advice = (
        "A rerun installs only packages from the index, as in `numpy==2.1.0`, on the organizers' Python. "
        "If your code needs these lines, put that code into the ZIP."
    )
    for line in read_requirements(package).left_out if REQUIREMENTS_FILE in package.files else ():
        findings.warn("requirement_left_out", f"{REQUIREMENTS_FILE}: a rerun leaves out {line}.", advice)


def _take(line: str, requirements: Requirements) -> None:
    conda = _CONDA_LINE.fullmatch(line)
    requirement = _parse(_from_conda(conda) if conda else line)
    if requirement is None:
        requirements.left_out.append(quoted(line, 120))
        return
    # torch==2.6.0+cu124 is on no general index, and conda freezes paths of the team's own machine.
    is_changed = (
        requirement.url or "+" in str(requirement.specifier) or (conda and conda["name"] != requirement.name)
    )
    requirement.url = None
    requirement.specifier = SpecifierSet(re.sub(r"\+[\w.-]+", "", str(requirement.specifier)))
    kept = str(requirement)
    if _ARCHIVE.search(requirement.name) or _MORE_THAN_A_NAME.search(kept):
        requirements.left_out.append(quoted(line, 120))
        return
    requirements.lines.append(kept)
    if is_changed:
        requirements.changed.append(f"{quoted(kept, 120)} in place of {quoted(line, 120)}")


def _leave_dependencies_to_torch(requirements: Requirements) -> None:
    names = {line: canonicalize_name(Requirement(line).name) for line in requirements.lines}
    others = [line for line, name in names.items() if not _TORCH_DEPENDENCY.fullmatch(name)]
    if len(others) < len(names) and "torch" in names.values():
        requirements.lines = others
        requirements.changed.insert(
            0, "the CUDA libraries and Triton that torch asks for, whatever was pinned"
        )


def _parse(line: str) -> Requirement | None:
    try:
        requirement = Requirement(line)
    except (InvalidRequirement, RecursionError):
        return None
    is_from_index = (requirement.url or "file:").startswith("file:") and requirement.name not in _CONDA_ONLY
    return requirement if is_from_index else None


def _from_conda(line: re.Match[str]) -> str:
    """The line as pip writes it, or nothing for a package that is not Python's, such as zlib."""
    name, version, build = line["name"], line["version"], line["build"]
    if build and not _PYTHON_BUILD.search(build):
        return ""
    # Without a build, conda takes 2.1 for any 2.1.x.
    if "*" in version or (not build and version.count(".") < 2):
        version = version.rstrip(".*") + ".*"
    return f"{name if build == 'pypi_0' else _PYPI_NAMES.get(name, name)}=={version}"
