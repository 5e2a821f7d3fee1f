"""Places365: one class for each image, which a mapping turns into scene tags."""

from collections.abc import Iterator
from pathlib import Path

from mumu_data.importers.image_folder import ImageFolder, is_image
from mumu_data.importers.lines import matching_lines
from mumu_data.importers.mappings import mapping_note, read_mapping, tags_in
from mumu_data.importers.source import Entry, Report, Source
from mumu_data.tags import Verdicts
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import Rules, load_rules

_NAME = "places365"
_LICENCE = "Places365 (Zhou et al. 2017). Research and education only; images keep their owners' terms."
_NAME_AND_NUMBER = r'"?(.+?)"?[\s,;]+"?(\d{1,6})"?[,;]*'
_CATEGORIES_FILE = "categories_places365.txt"


def read_places365(
    report: Report,
    images: ImageFolder,
    labels: Path | None,
    categories: Path | None,
    rules: Rules,
    mapping: Path | None,
) -> Source:
    """Without a list of `labels`, each image's folder names its class."""
    verdicts = _read_verdicts(rules, mapping)
    if labels:
        entries = _listed(
            labels, _class_names(categories or labels.parent / _CATEGORIES_FILE, report), verdicts, report
        )
    else:
        entries = _from_folders(images, verdicts, report)
    return Source(_NAME, _LICENCE, entries, notes=[mapping_note(_NAME, mapping)])


def _class_key(name: str) -> str:
    """The same for `/a/arena/hockey`, `arena/hockey` and the folder `arena-hockey`."""
    parts = name.strip().lower().replace("-", "/").replace("\\", "/").strip("/").split("/")
    return "/".join(parts[1:] if len(parts[0]) == 1 else parts)


def _read_verdicts(rules: Rules, mapping: Path | None) -> dict[str, Verdicts]:
    # The built-in mapping says nothing of scene tags that an organizer has added.
    considered = set(rules.tags["scene"]) & set((rules if mapping else load_rules()).tags["scene"])
    verdicts = {}
    for row in read_mapping(_NAME, mapping, ("class", "yes", "unchecked")):
        unchecked = tags_in(row, "unchecked", rules)
        absent = {("scene", label): False for label in considered if ("scene", label) not in unchecked}
        verdicts[_class_key(row["class"])] = absent | dict.fromkeys(tags_in(row, "yes", rules), True)
    return verdicts


def _class_names(path: Path, report: Report) -> dict[int, str]:
    if not path.is_file():
        raise MumuError(f"{path} is missing. Name the publisher's {_CATEGORIES_FILE} with --categories.")
    names: dict[int, str] = {}
    for line in matching_lines(path, _NAME_AND_NUMBER, "/a/airfield 0", report):
        if names.setdefault(int(line[2]), _class_key(line[1])) != _class_key(line[1]):
            raise MumuError(f"{path} gives the number {line[2]} to two classes. Is it {_CATEGORIES_FILE}?")
    return names


def _listed(
    labels: Path, names: dict[int, str], verdicts: dict[str, Verdicts], report: Report
) -> Iterator[Entry]:
    for line in matching_lines(labels, _NAME_AND_NUMBER, "Places365_val_00000001.jpg 165", report):
        name = names.get(int(line[2]), f"number {line[2]}")
        folder = _class_key(line[1].rpartition("/")[0])
        if folder in verdicts and folder != name:
            raise MumuError(
                f"{labels} gives {line[1]} the class {name}. Its numbers belong to another list of classes."
            )
        if name in verdicts:
            yield Entry([line[1]], tags=verdicts[name])
        else:
            report("class without a mapping, left out", line[1], name)


def _from_folders(images: ImageFolder, verdicts: dict[str, Verdicts], report: Report) -> Iterator[Entry]:
    for file in images.files():
        if is_image(file):
            parents = file.split("/")[:-1]
            keys = (_class_key("/".join(parents[-depth:])) for depth in (2, 1))
            if name := next((key for key in keys if key in verdicts), None):
                yield Entry([file], tags=verdicts[name])
            else:
                report(
                    "folder is no class, left out", file, "give --labels, or use `mumu data import folders`"
                )
