"""The code of an exported package: the runtime's own, less all that needs more than four libraries."""

import importlib.metadata
import re
import shutil
import sys
from pathlib import Path

import regex

from mumu_baseline.export.stand_ins import regex as regex_stand_in
from mumu_baseline.export.stand_ins import settings as settings_stand_in
from mumu_baseline.submission.exporting import RUNTIME_NAME, runtime_files, write_requirements
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.project_files import project_file

REQUIREMENTS = ("numpy", "onnxruntime", "pillow", "tokenizers")
_WITHOUT_TORCH = re.compile(
    r"(generation|onnx|text)/.*|(__init__|boxes|findings|images|loop|pipeline|predictor)\.py"
)
_CARRIED_IMPORT = re.compile(r"^( *)(import (?:lemminflect|regex))$", re.MULTILINE)


def _characters(name: str, everything: str) -> str:
    runs = regex.finditer(f"{name}+", everything)
    return "".join(f"\\U{run.start():08x}-\\U{run.end() - 1:08x}" for run in runs)


def write_code(folder: Path) -> None:
    files = {name: path for name, path in runtime_files().items() if _WITHOUT_TORCH.fullmatch(name)}
    files |= {"settings.py": Path(settings_stand_in.__file__)}
    runtime, classes = folder / RUNTIME_NAME, set()
    for name, path in files.items():
        source = path.read_text(encoding="utf-8")
        if name.startswith("text/"):
            source = _CARRIED_IMPORT.sub(r"\1from . \2", source)
            classes.update(re.findall(regex_stand_in.CLASS, source))
        (runtime / name).parent.mkdir(parents=True, exist_ok=True)
        (runtime / name).write_text(source, encoding="utf-8")
    text, everything = runtime / "text", "".join(map(chr, range(sys.maxunicode + 1)))
    shutil.copyfile(regex_stand_in.__file__, text / "regex.py")
    write_json(
        text / regex_stand_in.CLASSES_FILE, {name: _characters(name, everything) for name in sorted(classes)}
    )
    _carry_lemminflect(text / "lemminflect")
    shutil.copyfile(project_file("baseline/inference.py"), folder / "inference.py")
    write_requirements(folder, REQUIREMENTS)


def _carry_lemminflect(folder: Path) -> None:
    """It is 1 MB of plain Python and word lists, under the MIT licence."""
    installed = importlib.metadata.distribution("lemminflect")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(str(installed.locate_file("lemminflect")), folder, ignore=ignored)
    (folder / "LICENSE").write_text(installed.read_text("LICENSE") or "", encoding="utf-8")
    # Its only import that is not relative.
    rules = folder / "core" / "InflectionRules.py"
    rules.write_bytes(rules.read_bytes().replace(b"lemminflect import", b".. import"))
