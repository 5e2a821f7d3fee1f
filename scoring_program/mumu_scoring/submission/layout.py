"""Which files a submission must hold, and where."""

import json
import posixpath
import re

from mumu_scoring.submission.findings import Findings, quoted
from mumu_scoring.submission.package import MB, PREDICTIONS_FILE, Package
from mumu_scoring.submission.requirements import check_requirements

REQUIRED_FILES = (PREDICTIONS_FILE, "model/config.yaml", "inference.py", "requirements.txt", "README.md")
WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")

_OTHER_WEIGHT_SUFFIXES = (
    ".onnx",
    ".ort",
    ".ckpt",
    ".gguf",
    ".h5",
    ".keras",
    ".npz",
    ".pb",
    ".pte",
    ".tflite",
)
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")
_LFS_POINTER = b"version https://git-lfs"
_POINTER_BYTES = 1024
_SHARD = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})(\.\w+)")
_LAYOUT = f"The root must hold {', '.join(REQUIRED_FILES)} and the weights in model/."


def outer_folder(package: Package) -> str:
    """The folder, with its slash, that holds what belongs at the root; or nothing."""
    if PREDICTIONS_FILE in package.files:
        return ""
    nested = [
        name.removesuffix(PREDICTIONS_FILE) for name in package.files if name.endswith(f"/{PREDICTIONS_FILE}")
    ]
    return min((root for root in nested if "inference.py" not in package.files), key=len, default="")


def check_layout(package: Package, findings: Findings) -> str | None:
    """Check the files other than the predictions, and return the name of those."""
    if package.bare:
        return PREDICTIONS_FILE
    root = outer_folder(package)
    if root:
        advice = "Zip the folder's contents, not the folder: `zip -r ../submission.zip .` from inside it."
        findings.fault("outer_folder", f"The files are inside the outer folder {quoted(root)}.", advice)
    elif PREDICTIONS_FILE not in package.files and "inference.py" not in package.files:
        for name in package.files:
            if name.lower().endswith(_ARCHIVE_SUFFIXES):
                example = f"The submission holds the archive {quoted(name)} in place of its files."
                findings.fault(
                    "nested_archive", example, f"Upload one ZIP, not an archive inside a ZIP. {_LAYOUT}"
                )
                return None
    for required in REQUIRED_FILES:
        if root + required not in package.files:
            findings.fault("missing_file", f"{required} is missing.{_near_miss(package, required)}", _LAYOUT)
    _check_no_platform_command(package, findings)
    _check_weights(package, f"{root}model/", findings)
    check_requirements(package, findings)
    return root + PREDICTIONS_FILE if root + PREDICTIONS_FILE in package.files else None


def _near_miss(package: Package, required: str) -> str:
    stem = posixpath.basename(required).partition(".")[0].lower().rstrip("s")
    similar = [name for name in package.files if posixpath.basename(name).lower().startswith(stem)]
    return f" There is {quoted(min(similar, key=len))}; is that it?" if similar else ""


def _check_no_platform_command(package: Package, findings: Findings) -> None:
    for name in ("metadata.yaml", "metadata"):
        # Codabench's worker adds a `metadata` of its own to the unpacked folder.
        if name in package.files and (name == "metadata.yaml" or package.archive is not None):
            advice = "Codabench would run it as a program. Remove it, or move it into a folder."
            findings.fault("platform_metadata", f"There is a {name} file at the root.", advice)


def _check_weights(package: Package, folder: str, findings: Findings) -> None:
    in_model = [name for name in package.files if name.startswith(folder)]
    weights = [name for name in in_model if name.lower().endswith(WEIGHT_SUFFIXES)]
    if not weights:
        _explain_no_weights(package, findings)
    for name in weights:
        size = package.size(name)
        if size == 0:
            findings.fault("empty_weights", f"{quoted(name)} is empty.", "Save the weights again.")
        elif size < _POINTER_BYTES and package.read(name).startswith(_LFS_POINTER):
            example = f"{quoted(name)} is a Git LFS pointer, not weights."
            findings.fault("lfs_pointer", example, "Run `git lfs pull`, then pack again.")
    expected = _numbered_siblings(weights)
    for name in in_model:
        if name.endswith(".index.json"):
            expected |= _indexed_shards(package, name, weights, findings)
    for name in sorted(expected - package.files.keys()):
        findings.fault("missing_shard", f"The shard {quoted(name)} is missing.", "Include every shard.")


def _explain_no_weights(package: Package, findings: Findings) -> None:
    accepted = ", ".join(WEIGHT_SUFFIXES)
    unlisted = next((name for name in package.files if name.lower().endswith(_OTHER_WEIGHT_SUFFIXES)), None)
    if unlisted is None:
        findings.fault("no_weights", "model/ holds no weights.", f"Put them there as {accepted} files.")
        return
    advice = "Save the weights in one of these formats, in model/."
    if unlisted.lower().endswith((".onnx", ".ort")):
        advice = (
            "ONNX models are welcome. Keep the graph, and store its weights beside it in model/: "
            '`onnx.save(onnx.load("in.onnx"), "model/model.onnx", save_as_external_data=True, '
            'location="weights.bin", size_threshold=0)`. ONNX Runtime loads it as before.'
        )
    example = f"The rules accept weights only as {accepted} files, and {quoted(unlisted)} is not one."
    findings.fault("no_weights", example, advice)


def _numbered_siblings(weights: list[str]) -> set[str]:
    """The shards that must exist beside these, so that a gap is found. Numbering starts at 0 or at 1."""
    shards = [shard for name in weights if (shard := _SHARD.fullmatch(name))]
    from_zero = {shard[1] for shard in shards if int(shard[2]) == 0}
    siblings = set()
    for stem, number, total, suffix in (shard.groups() for shard in shards):
        first = 0 if stem in from_zero else 1
        for sibling in (first, min(int(number) + 1, int(total) - 1 + first)):
            siblings.add(f"{stem}-{sibling:0{len(number)}d}-of-{total}{suffix}")
    return siblings


def _indexed_shards(package: Package, index: str, weights: list[str], findings: Findings) -> set[str]:
    advice = "Save the sharded model again."
    try:
        content = package.read(index) if package.size(index) < 16 * MB else b""
        names = set(json.loads(content)["weight_map"].values())
        listed = {posixpath.normpath(posixpath.join(posixpath.dirname(index), name)) for name in names}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        findings.fault("bad_index", f"{quoted(index)} has no readable weight_map.", advice)
        return set()
    for name in weights:
        shard = _SHARD.fullmatch(name)
        if shard and f"{shard[1]}{shard[4]}.index.json" == index and name not in listed:
            findings.fault("bad_index", f"The shard {quoted(name)} is not listed in {quoted(index)}.", advice)
    return listed
