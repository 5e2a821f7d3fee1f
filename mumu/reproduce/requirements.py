"""Reading a stranger's requirements.txt. Installing has no sandbox, so only package names get through."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from mumu_scoring.common.textfiles import read_text
from mumu_scoring.submission.findings import quoted

_NAME = r"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?"
_VERSION = r"(?:===?|[<>]=?|[~!]=) *[\w.*+!-]+"
_REQUIREMENT = re.compile(
    rf"(?P<name>{_NAME}) *(?P<extras>\[[\w., -]*\])? *"
    rf"(?:\(?(?P<versions>{_VERSION}(?: *, *{_VERSION})*)\)?|(?P<local>@ *file:\S+))?"
    r" *(?P<marker>;[\w .,<>=!~()'\"-]+)?",
    re.ASCII,
)
_ARCHIVE = re.compile(r"\.(whl|zip|tar|t?gz|tbz|bz2|txz|tlz|xz|lz|lzma|zst)$", re.IGNORECASE)
_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(.+)")
_BUILD_LABEL = re.compile(r"\+[\w.]+")


@dataclass
class Requirements:
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left out or changed."""


def read_requirements(package: Path) -> Requirements:
    found = Requirements()
    root = package.resolve()
    files = [root / "requirements.txt"]
    for path in files:
        for written in re.sub(r"\\\n", " ", read_text(path)).split("\n"):
            line = " ".join(re.sub(r"(^|\s)#.*|\s--hash[ =]\S+", "", written).replace("\ufeff", "").split())
            include = _INCLUDE.fullmatch(line)
            inner = (
                (path.parent / include[1].replace("\\", "/").replace("\0", "")).resolve() if include else None
            )
            if inner is not None and inner.is_relative_to(root) and inner.is_file():
                files += [] if inner in files else [inner]
            elif line:
                _take(line, found)
    return found


def _take(line: str, found: Requirements) -> None:
    parts = _REQUIREMENT.fullmatch(line)
    if parts is None or _ARCHIVE.search(parts["name"]):
        found.notes.append(f"Left out of the environment, as it is no package name: {quoted(line, 120)}.")
        return
    # torch==2.6.0+cu124 is on no general index, and conda freezes paths of the team's own machine.
    versions = _BUILD_LABEL.sub("", parts["versions"] or "").replace(" ", "")
    kept = f"{parts['name']}{parts['extras'] or ''}{versions}{parts['marker'] or ''}"
    found.lines.append(kept)
    if parts["local"] or "+" in (parts["versions"] or ""):
        found.notes.append(f"Installed {quoted(kept, 120)} in place of {quoted(line, 120)}.")
