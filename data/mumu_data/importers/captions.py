"""Flickr30k and Conceptual Captions."""

import csv
import logging
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from statistics import mode

from mumu_data.importers.coco import read_coco
from mumu_data.importers.image_folder import ImageFolder
from mumu_data.importers.lines import UNREADABLE_ROW, matching_lines, numbered_lines, unquoted
from mumu_data.importers.own_labels import IMAGE_COLUMN, captions_in
from mumu_data.importers.source import MISSING_IMAGE, UNKNOWN_LICENCE, Entry, Report, Source
from mumu_data.tables import read_table
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import IMAGE_SUFFIXES
from mumu_scoring.common.textfiles import read_json

_FLICKR_LICENCE = (
    "Flickr30k (Young et al. 2014). Research and education only; photos keep their Flickr licences."
)
_CONCEPTUAL_LICENCE = (
    "Conceptual Captions (Google; Sharma et al. 2018). Free use with credit; images keep their owners' terms."
)
# The publisher's `name.jpg#0<tab>caption`, and the exports `name.jpg| 0| caption` and `name.jpg,caption`.
_FLICKR_LINE = (
    r'"?([^\t|,;#"]+\.(?:jpe?g|png))'
    r'(?:#\d+"?\s*[\s|,;]|"?\s*([\t|,;])\s*(?:"?\d+"?\s*(?:\2|\s{2}))?)(.*)'
)
_FLICKR_HEADINGS = ("caption", "comment", "raw")
_WORD = re.compile(r"(?<!\S)[^\W\d]")
_URL = re.compile(r"https?://\S.*", re.IGNORECASE)
_DELIMITER_AT_URL = re.compile(r'([,;])\s*"?https?://|^"?https?://[^\s,;]*([,;])', re.IGNORECASE)
_log = logging.getLogger(__name__)
_ROW_AND_CHECKSUM = re.compile(r"\d+_(\d+)")


def read_flickr30k(report: Report, path: Path) -> Source:
    """The publisher's token file, an export of it, or Karpathy and Fei-Fei's JSON."""
    _, first_line = next(numbered_lines(path), (0, ""))
    if first_line.startswith("{"):
        source = read_coco(report, captions=path)
        source.licence = _FLICKR_LICENCE if source.licence == UNKNOWN_LICENCE else source.licence
        return source
    entries: dict[str, Entry] = {}
    for name, caption in _flickr_captions(path, first_line, report):
        entry = entries.setdefault(name.casefold(), Entry([name]))
        entry.captions = [*(entry.captions or ()), caption]
    return Source("flickr30k", _FLICKR_LICENCE, entries.values())


def _flickr_captions(path: Path, first_line: str, report: Report) -> Iterator[tuple[str, str]]:
    """The usual exports leave delimiters in a caption unquoted, so only other layouts are read as tables."""
    headings = [cell.strip(' "').lower() for cell in re.split(r"[\t|,;]", first_line)]
    headings = [heading for heading in headings if not heading.endswith("number")]
    if set(headings) & set(_FLICKR_HEADINGS) and (len(headings) != 2 or headings[0] in _FLICKR_HEADINGS):
        for row in read_table(path, IMAGE_COLUMN | {"caption": _FLICKR_HEADINGS}):
            yield from ((row["image"], caption) for caption in captions_in(row["caption"]) or [""])
        return
    for line in matching_lines(path, _FLICKR_LINE, "1000092795.jpg#0<tab>A caption .", report):
        cell = unquoted(line[3])
        # A tab ends the caption, unless it stood within quotes.
        yield line[1].strip(), cell if cell != line[3].strip() else unquoted(cell.partition("\t")[0])


def read_conceptual_captions(
    report: Report, path: Path, images: ImageFolder, first_row: int | None
) -> Source:
    """Pair the TSV's rows with downloaded images. `first_row` is the first row's number in file names."""
    return Source(
        "conceptual-captions", _CONCEPTUAL_LICENCE, _conceptual_entries(report, path, images, first_row)
    )


def _conceptual_entries(
    report: Report, path: Path, images: ImageFolder, first_row: int | None
) -> Iterator[Entry]:
    downloads = _Downloads(images, first_row)
    rows = list(_conceptual_rows(path, report, by_position=first_row is not None))
    if not rows:
        raise MumuError(f"No line of {path} has the form `caption<tab>URL`. Is it the right file?")
    url_names = Counter(_url_name(url) for url in {url for _, _, url in rows})
    captions: dict[str, list[str]] = {}
    for row, caption, url in rows:
        if file := downloads.find(row, url, url_names[_url_name(url)] == 1):
            captions.setdefault(file, []).append(caption)
        else:
            report(MISSING_IMAGE, f"row {row + 1}", url)
    if downloads.numbered and first_row is None and len(captions) < len(downloads.numbered) / 2:
        raise MumuError(
            "The images are named by row number, and a wrong guess would give each its neighbour's caption. "
            "Say with --first-row 0 or --first-row 1 which number the first row has."
        )
    yield from (Entry([file], captions=texts) for file, texts in captions.items())


def _conceptual_rows(path: Path, report: Report, *, by_position: bool) -> Iterator[tuple[int, str, str]]:
    """Yield (row, caption, URL), counting from 0. With `by_position`, an unreadable row is an error."""
    row = 0
    layout = _Layout([line for _, line in islice(numbered_lines(path), 1000)], path)
    for number, line in numbered_lines(path):
        if pair := layout.caption_and_url(line):
            yield row, *pair
        elif by_position and (row or ("\t" in line and "url" not in line.lower())):
            raise MumuError(
                f"{path}, line {number} is not `caption<tab>URL`, so the numbers of the later rows are in "
                "doubt. Use the file that the images were downloaded with."
            )
        else:
            report(UNREADABLE_ROW, f"{path.name}, line {number}", line[:120])
        row += bool(pair or row)


class _Layout:
    """The columns of the URL and the caption, as most of the first `lines` have them."""

    def __init__(self, lines: list[str], path: Path) -> None:
        marks = (
            "\t" if "\t" in line else "".join(chain(*_DELIMITER_AT_URL.findall(line)[:1])) for line in lines
        )
        self._delimiter = mode([mark for mark in marks if mark] or "\t")
        rows = list(map(self._cells, lines))
        shapes = [(at, len(cells)) for cells in rows if (at := _url_column(cells)) is not None]
        self._url, self._width = mode(shapes or [(1, 2)])
        rows = [cells for cells in rows if len(cells) == self._width]
        others = [at for at in range(self._width) if at != self._url] or [1]
        headings = [cell.lower() for cell in rows[0]] if rows and _url_column(rows[0]) is None else []
        named = [at for at in others if headings and headings[at] in ("caption", "text", "alt text")]
        self._caption = max(
            named or others, key=lambda at: sum(len(_WORD.findall("".join(c[at : at + 1]))) for c in rows)
        )
        if len(others) > 1 and not named:
            _log.info(
                "The captions are taken from column %d of %s, which has the most words.",
                self._caption + 1,
                path,
            )

    def _cells(self, line: str) -> list[str]:
        if self._delimiter == "\t":  # The publisher quotes nothing, and has lone quotes.
            return list(map(unquoted, line.split("\t")))
        cells: list[str] = []
        padded = re.search(r'[,;] +"?https?://|https?://[^\s,;]*[,;] ', line)
        for cell in next(
            csv.reader([line.rstrip(",;")], delimiter=self._delimiter, skipinitialspace=bool(padded))
        ):
            # In `URL,a dog, asleep` the space shows that the second comma is the caption's.
            cells.append(cells.pop() + self._delimiter + cell if cell.startswith(" ") and cells else cell)
        return [cell.strip() for cell in cells]

    def caption_and_url(self, line: str) -> tuple[str, str] | None:
        if (self._caption, self._url, self._width) == (0, 1, 2):  # Either may hold an unquoted delimiter.
            match = re.fullmatch(r'(.*?)[\t,;]\s*"?(https?://[^\t]*?)"?[,;\s]*(\t.*)?', line, re.IGNORECASE)
            return (unquoted(match[1]), match[2]) if match else None
        cells = self._cells(line)
        if self._width == 2:
            cells[1:] = [self._delimiter.join(cells[1:])]
        fits = _url_column(cells) == self._url and self._caption < len(cells) <= self._width
        return (cells[self._caption], cells[self._url]) if fits else None


def _url_column(cells: list[str]) -> int | None:
    return next((at for at, cell in enumerate(cells) if _URL.fullmatch(cell)), None)


def _url_name(url: str) -> str:
    return url.partition("?")[0].rpartition("/")[2]


class _Downloads:
    """Files by the URL in img2dataset's JSON beside them, by ROW_CRC32, by row number, or by name."""

    def __init__(self, images: ImageFolder, first_row: int | None) -> None:
        self._first_row = first_row
        self._by_url: dict[str, str] = {}
        self._by_name: dict[str, list[str]] = {}
        self.numbered: dict[int, list[str]] = {}
        files = dict.fromkeys(images.files())
        for file in files:
            path = PurePosixPath(file)
            if path.suffix and path.suffix.lower() not in IMAGE_SUFFIXES:
                continue
            if (sidecar := str(path.with_suffix(".json"))) in files:
                details = read_json(Path(images.absolute(sidecar)))
                if isinstance(details, dict) and isinstance(details.get("url"), str):
                    self._by_url.setdefault(details["url"], file)
                    continue
            self._by_name.setdefault(
                path.stem if _ROW_AND_CHECKSUM.fullmatch(path.stem) else path.name, []
            ).append(file)
            if path.stem.isdecimal():
                self.numbered.setdefault(int(path.stem), []).append(file)

    def find(self, row: int, url: str, name_is_unique: bool) -> str | None:
        if url in self._by_url:
            return self._by_url[url]
        fitting = self._by_name.get(f"{row}_{zlib.crc32(url.encode())}")
        if not fitting and self._first_row is not None:
            fitting = self.numbered.get(row + self._first_row)
        elif not fitting and name_is_unique:
            name = _url_name(url)
            fitting = self._by_name.get(name) or self._by_name.get(name.rpartition(".")[0])
        return fitting[0] if fitting and len(fitting) == 1 else None
