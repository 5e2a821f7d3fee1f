"""A user's own tags and captions: a folder for each tag, or a table."""

import ast
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mumu_data.importers.image_folder import ImageFolder, is_image, path_parts
from mumu_data.importers.lines import UNREADABLE_ROW
from mumu_data.importers.mappings import mapping_note, read_mapping, tags_in
from mumu_data.importers.source import UNKNOWN_LICENCE, Entry, Report, Source
from mumu_data.tables import Row, parse_number, read_table
from mumu_data.tags import Tag, Verdicts, agreed
from mumu_data.words import words
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.rules import NAMESPACES, Rules, load_rules

_log = logging.getLogger(__name__)
_MAPPING = "tag-names"
_BROAD = {("scene", "indoor"), ("scene", "outdoor")}
_PATH_HEADINGS = ("image path", "file path", "path", "image file", "file name", "image name", "file")
IMAGE_COLUMN = {"image": (*_PATH_HEADINGS, "img", "photo", "picture", "image id", "name", "id")}
_CAPTION_HEADING = re.compile(r"(caption|text|description|sentence)s? ?\d*")
_LIST_HEADING = re.compile(
    rf"(tag|label|choice|class|classe|category|({'|'.join(NAMESPACES)})( tag)?)s? ?\d*"
)
_VERDICT_HEADING = re.compile(r"conf(idence)?|(is )?(present|positive)|presence|applies|verdict")
_EMPTY_CELLS = ("", "-", "nan", "n/a", "#n/a", "none", "null")
_MARKS = dict.fromkeys(("1", "yes", "y", "true", "x", "是", "✓"), True)
_MARKS |= dict.fromkeys(("0", "no", "n", "false", "否"), False)


class _TagNames:
    """The tags that a typed name stands for, whatever its case, spacing and number."""

    def __init__(self, rules: Rules, mapping: Path | None) -> None:
        self._tags: dict[str, list[Tag]] = defaultdict(list)
        for tag in rules.tag_labels:
            name = self.key(tag[1])
            for spelling in (name, f"{name}s", f"{name}es", re.sub("y$", "ies", name), tag[0] + name):
                self._tags[spelling] += [tag] * (tag not in self._tags[spelling])
        for row in read_mapping(_MAPPING, mapping, ("name", "tags")):
            tags = tags_in(row, "tags", rules if mapping else load_rules())
            if mapping or self.key(row["name"]) not in self._tags:
                self._tags[self.key(row["name"])] = [tag for tag in tags if tag in rules.tag_labels]
        self._labels = [label for _, label in rules.tag_labels]

    @staticmethod
    def key(name: str) -> str:
        return "".join(words(name))

    def __getitem__(self, name: str) -> list[Tag]:
        key = self.key(name)
        return self._tags.get(key) or self._tags.get(key.lstrip("0123456789"), [])

    def of_folder(self, name: str) -> list[tuple[Tag, bool]]:
        """What a folder says of its photos. Those in `not wedding` lack that tag."""
        first, *rest = words(name) or [""]
        if self[name] or first not in ("no", "not", "non"):
            return [(tag, True) for tag in self[name]]
        return [(tag, False) for tag in self[" ".join(rest)]]

    def advice(self, name: str) -> str:
        return f'"{name}" is no tag.{did_you_mean(name, self._labels)} --mapping can give it one.'


def _verdicts(present: Collection[Tag], checked: Iterable[Tag]) -> Verdicts:
    return dict.fromkeys(checked, False) | dict.fromkeys(present, True)


def _checked_beside(
    present: Collection[Tag], used: Collection[Tag], rules: Rules, all_tags: bool
) -> list[Tag]:
    """The tags that count as checked: the other folders' tags of the same namespace.

    `indoor` and `outdoor` form a group of their own, since a photo in `forest` may be outdoor too.
    """
    if all_tags:
        return [tag for tag in rules.tag_labels if any(tag[0] == other[0] for other in present)]
    kinds = {(tag[0], tag in _BROAD) for tag in present}
    return [tag for tag in used if (tag[0], tag in _BROAD) in kinds]


def read_images(report: Report, images: ImageFolder) -> Source:
    """Every image in the folder and below it, without labels."""

    def entries() -> Iterator[Entry]:
        for file in images.files():
            if is_image(file):
                yield Entry([file])
            else:
                report("not an image, left out", file, "its suffix is that of no image format")

    return Source("images", UNKNOWN_LICENCE, entries(), unlabelled=True)


def read_folders(
    report: Report, images: ImageFolder, rules: Rules, mapping: Path | None, all_tags: bool = False
) -> Source:
    """Each folder on an image's path may name a tag. Equal files of one name are one image."""
    names = _TagNames(rules, mapping)
    copies: dict[tuple[str, int], list[tuple[str, Verdicts]]] = defaultdict(list)
    unknown = set()
    for file in images.files():
        *folders, name = file.split("/")
        folders = folders or [images.folder.name]
        if not is_image(file):
            report("not an image, left out", file, "its suffix is that of no image format")
        elif verdicts := {tag: applies for folder in folders for tag, applies in names.of_folder(folder)}:
            path = Path(images.absolute(file))
            copies[name, path.stat().st_size if path.exists() else -1].append((file, verdicts))
        else:
            unknown.add(folders[-1])
            report("folder is no tag, left out", file, names.advice(folders[-1]))
    tagged: dict[str, list[tuple[Tag, bool]]] = defaultdict(list)
    for namesakes in copies.values():
        first_files: dict[str, str] = {}
        for file, verdicts in namesakes:
            content = fingerprint(Path(images.absolute(file))) if len(namesakes) > 1 else ""
            tagged[first_files.setdefault(content, file)] += verdicts.items()
    used = {tag for verdicts in tagged.values() for tag, applies in verdicts if applies}
    if unknown:
        _log.warning("These folders name no tag: %s. --mapping can give them one.", listed(sorted(unknown)))
    if used:
        _log.info("The folders give these tags: %s.", ", ".join(sorted(label for _, label in used)))

    def entry(file: str) -> Entry:
        stated = agreed(tagged[file])
        checked = _checked_beside([tag for tag in stated if stated[tag]], used, rules, all_tags)
        return Entry([file], tags=_verdicts((), checked) | stated)

    entries = map(entry, sorted(tagged, key=lambda file: (file.split("/")[:-1], file)))
    return Source("folders", UNKNOWN_LICENCE, entries, notes=[mapping_note(_MAPPING, mapping)])


def read_label_table(
    report: Report, path: Path, rules: Rules, mapping: Path | None, all_tags: bool = False
) -> Source:
    """Columns hold captions, lists of tags, or one tag's yes and no. The rows of an image are joined."""
    names = _TagNames(rules, mapping)
    rows = read_table(path, IMAGE_COLUMN)
    headings = {heading: " ".join(words(heading)) for heading in (rows[0].unused if rows else ())}
    captions = [heading for heading, key in headings.items() if _CAPTION_HEADING.fullmatch(key)]
    lists = [heading for heading, key in headings.items() if _LIST_HEADING.fullmatch(key)]
    marks = {heading: _marks(rows, heading) for heading in headings if names[heading]}
    if not (captions or lists or marks):
        raise MumuError(
            f"{path} has no rows with a column of labels. Head one with caption, tags, "
            f"{', '.join(NAMESPACES)} or the name of a tag. It has: {listed(headings) or 'nothing else'}."
        )
    unused = [heading for heading in headings if heading not in (*captions, *lists, *marks)]
    row_verdicts = _row_verdicts(rows, unused) if lists else None
    if unused:
        _log.warning("These columns of %s are not used: %s.", path, ", ".join(unused))

    entries: dict[str, Entry] = {}
    present: dict[str, set[Tag]] = defaultdict(set)
    answered: dict[str, set[str]] = defaultdict(set)
    used: dict[str, set[Tag]] = defaultdict(set)
    for position, row in enumerate(rows):
        if not (key := "/".join(path_parts(row["image"]))):
            report(UNREADABLE_ROW, row, "it names no image")
            continue
        entry = entries.setdefault(key, Entry([row["image"]], tags={}, captions=[]))
        texts = [text for heading in captions for text in captions_in(row.unused[heading])]
        entry.captions = (entry.captions or []) + texts
        for heading, column in marks.items():
            if (mark := column[position]) is not None:
                entry.tags = (entry.tags or {}) | dict.fromkeys(names[heading], mark)
                present[key].update(names[heading] * mark)
        for heading in lists:
            tags, whole = _listed_tags(row, heading, names, report)
            if row_verdicts:  # Each row answers for its own tags alone.
                if (applies := row_verdicts[position]) is not None:
                    entry.tags = (entry.tags or {}) | dict.fromkeys(tags, applies)
                continue
            present[key] |= tags
            used[group := headings[heading].rstrip("0123456789 ")] |= tags
            answered[key] |= {group} if whole else set()

    def finished() -> Iterator[Entry]:
        for key, entry in entries.items():
            checked = {tag for group in answered[key] for tag in used[group]}
            namespaces = {tag[0] for tag in checked} | {group.split()[0] for group in answered[key]}
            if all_tags:
                checked = {tag for tag in rules.tag_labels if tag[0] in namespaces}
            entry.tags = _verdicts((), checked) | (entry.tags or {}) | _verdicts(present[key], ())
            if entry.tags or entry.captions:
                yield entry
            else:
                report("image without labels, left out", key, 'write "none" where no tag applies')

    notes = [mapping_note(_MAPPING, mapping)] if lists or marks else []
    return Source("csv", UNKNOWN_LICENCE, finished(), notes=notes)


def captions_in(cell: str) -> list[str]:
    """The cell's caption, or its several where pandas or a JSON export wrote a list into it."""
    if cell.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy writes no commas between the items, and Python would join them into one text.
            texts = ast.literal_eval(re.sub(r"""(?<=[^\\,]['"])\s+(?=['"])""", ", ", cell))
            if all(isinstance(text, str) for text in texts):
                return list(texts)
    return [] if cell.lower() in _EMPTY_CELLS else [cell]


def _marks(rows: list[Row], heading: str) -> list[bool | None]:
    """Read a column of yes and no. An empty cell is unchecked, or no if the column has only ticks."""
    marks = []
    for row in rows:
        number = parse_number(cell := row.unused[heading].lower())
        marks.append(_MARKS.get(cell if number is None else f"{number:g}"))
        if cell and marks[-1] is None:
            raise MumuError(f'{row}: {heading} is "{row.unused[heading]}". Write 1 or 0, or yes or no.')
    return marks if False in marks or True not in marks else [bool(mark) for mark in marks]


def _row_verdicts(rows: list[Row], unused: list[str]) -> list[bool | None] | None:
    """Whether each row's tags apply, if a column says so, as in Open Images. It is taken out of `unused`."""
    for heading in unused:
        if _VERDICT_HEADING.fullmatch(" ".join(words(heading))):
            unused.remove(heading)
            marks = _marks(rows, heading)
            return marks if False in marks else None
        answers = {(row["image"], row.unused[heading].lower()) for row in rows if row.unused[heading]}
        varies_within_an_image = len(answers) > len(dict(answers))
        if varies_within_an_image and {answer for _, answer in answers} <= {*_MARKS, "-1", "0.0", "1.0"}:
            raise MumuError(
                f'The column "{heading}" of {rows[0].path} may say that a row\'s tag does not apply. '
                "Head it `present` if it does, with 1 and 0, or else remove it."
            )
    return None


def _listed_tags(row: Row, heading: str, names: _TagNames, report: Report) -> tuple[set[Tag], bool]:
    """A cell's tags, and whether it is a full answer: not empty, and with no unknown name."""
    tags: set[Tag] = set()
    whole = bool(row.unused[heading])
    cell = row.unused[heading].removeprefix('{"choices":')  # Label Studio's form for several choices
    for part in re.split(r"[,;|/，、；\n]", cell):
        spaced = part.split()
        for name in spaced if not names[part] and all(names[word] for word in spaced) else [part]:
            tags.update(names[name])
            if not names[name] and names.key(name) not in ("", "none"):
                report("unknown tag, left out", row, names.advice(name.strip()))
                whole = False
    return tags, whole
