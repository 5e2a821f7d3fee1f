"""import.json, and the checks that keep a second import from replacing labels that it does not bring."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from mumu_data.fingerprints import StoredFingerprints
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.textfiles import check_format_version, convert, read_json
from mumu_scoring.split import ANNOTATIONS_FILE, CATEGORIES_FILE, INFO_FILE

IMPORT_FORMAT = 2
IMPORT_FILE = "import.json"
LABEL_FILES = (ANNOTATIONS_FILE, CATEGORIES_FILE, INFO_FILE)
LABEL_COUNTS = ("tagged images", "boxes", "captions")


class ImportInfo(msgspec.Struct, frozen=True):
    """Version 1 lacks the last three fields."""

    format_version: int = IMPORT_FORMAT
    source: str = ""
    free_text: bool = False
    notes: list[str] = []
    counts: dict[str, int] = {}
    problems: dict[str, int] = {}
    inputs: list[str] = []
    written: dict[str, str] = {}
    """The fingerprint of each label file, which tells an edit."""
    added_synonyms: dict[str, list[str]] = {}
    """Those that MUMU gave each category. They count in scoring, but never merge two categories."""


def read_import_info(folder: Path) -> ImportInfo:
    """A split that was made by other means has the defaults."""
    if not (folder / IMPORT_FILE).is_file():
        return ImportInfo()
    info = convert(read_json(folder / IMPORT_FILE), ImportInfo, folder / IMPORT_FILE)
    check_format_version(info.format_version, IMPORT_FORMAT, folder / IMPORT_FILE)
    return info


def _refusal(out: Path, reason: str) -> MumuError:
    return MumuError(
        f"{out} holds an earlier import, {reason}. Nothing was changed. "
        "Give this one its own --name or --out, or replace the earlier one with --overwrite."
    )


def check_same_inputs(out: Path, inputs: list[str]) -> None:
    """An import may replace an unedited one whose inputs it reads too."""
    if not (out / IMPORT_FILE).is_file():
        return
    earlier = read_import_info(out)
    if not earlier.written:
        raise _refusal(out, "from a release that did not record its inputs")
    if edited := [name for name, digest in earlier.written.items() if fingerprint(out / name) != digest]:
        raise _refusal(out, f"in which {listed(edited)} was edited")
    if others := [path for path in earlier.inputs if path not in inputs]:
        raise _refusal(out, f"made from {listed(others)}")


def check_same_data(out: Path, new: Path, counts: Mapping[str, int]) -> None:
    """Files of the same names may hold another data set now."""
    earlier = read_import_info(out).counts
    if lost := [kind for kind in LABEL_COUNTS if earlier.get(kind) and not counts.get(kind)]:
        raise _refusal(out, f"with {listed(lost)}, of which this one has none")
    photos = StoredFingerprints(out).contents
    if photos and len(gone := photos - StoredFingerprints(new).contents) > len(photos) / 2:
        raise _refusal(out, f"with {len(photos):,} photos, of which this one lacks {len(gone):,}")
