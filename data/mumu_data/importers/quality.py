"""KonIQ-10k, SPAQ and LIVE Challenge: opinion scores, which thresholds turn into tags."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mumu_data.importers.mappings import mapping_note, read_mapping, tags_in
from mumu_data.importers.source import Entry, Report, Source
from mumu_data.tables import Row, decimal_mark, parse_number, read_grids, read_table
from mumu_data.tags import Tag, agreed
from mumu_scoring.common.errors import MumuError, require
from mumu_scoring.common.images import IMAGE_SUFFIXES
from mumu_scoring.rules import Rules

Scores = dict[str, float]
"""An image's scores, by lower-case column name."""

_LICENCES = {
    "koniq10k": "KonIQ-10k (Hosu et al. 2020). Research use.",
    "spaq": "SPAQ (Fang, Zhu, Zeng, Ma and Wang 2020). Education and research only.",
    "live-challenge": "LIVE In the Wild Challenge (Ghadiyaram and Bovik 2016). "
    "© 2015 The University of Texas at Austin.",
}
_IMAGE = {"image name": ("image", "name", "file name")}
_VOTES = ("c1", "c2", "c3", "c4", "c5")
_SPAQ_SCORES = ("mos", "brightness", "colorfulness", "contrast", "noisiness", "sharpness")
_SPAQ_SCENES = (
    "animal",
    "cityscape",
    "human",
    "indoor scene",
    "landscape",
    "night scene",
    "plant",
    "still-life",
    "others",
)
_COLUMNS = {"koniq10k": ("mos",), "live-challenge": ("mos",), "spaq": _SPAQ_SCORES + _SPAQ_SCENES}
_MAX_DEVIATION = 30
_PRACTICE_IMAGE = re.compile(r"t\d\.bmp", re.IGNORECASE)


@dataclass(frozen=True)
class _Threshold:
    column: str
    low: float
    high: float
    verdicts: list[tuple[Tag, bool]]


def scored_source(
    name: str, scores: Iterable[tuple[str, Scores]], rules: Rules, mapping: Path | None
) -> Source:
    thresholds = [
        _threshold(row, name, rules)
        for row in read_mapping(name, mapping, ("score", "from", "to", "yes", "no"))
    ]

    def entry(image: str, values: Scores) -> Entry:
        met = (
            rule
            for rule in thresholds
            if rule.column in values and rule.low <= values[rule.column] <= rule.high
        )
        return Entry([image], tags=agreed(verdict for rule in met for verdict in rule.verdicts))

    return Source(
        name, _LICENCES[name], (entry(*pair) for pair in scores), notes=[mapping_note(name, mapping)]
    )


def _threshold(row: Row, source: str, rules: Rules) -> _Threshold:
    if row["score"].lower() not in _COLUMNS[source]:
        raise MumuError(
            f'{row}: {source} has no score "{row["score"]}". It has: {", ".join(_COLUMNS[source])}.'
        )
    low, high = row.number("from") if row["from"] else -math.inf, row.number("to") if row["to"] else math.inf
    verdicts = [(tag, column == "yes") for column in ("yes", "no") for tag in tags_in(row, column, rules)]
    return _Threshold(row["score"].lower(), low, high, verdicts)


def koniq_scores(path: Path) -> Iterator[tuple[str, Scores]]:
    """The mean vote from 1 to 5. The authors' two files give MOS on different scales, but the same votes."""
    for row in read_table(path, _IMAGE | dict.fromkeys(_VOTES, ())):
        votes = [row.number(column, low=0) for column in _VOTES]
        if not sum(votes):
            raise MumuError(f"{row}: c1 to c5 are all 0, so the image has no rating.")
        mean = sum(grade * count for grade, count in enumerate(votes, start=1)) / sum(votes)
        yield row["image name"], {"mos": round(mean, 6)}


def spaq_scores(scores: Path, scenes: Path | None) -> Iterator[tuple[str, Scores]]:
    by_image: dict[str, tuple[str, Scores]] = {}
    for path, columns, highest in ((scores, _SPAQ_SCORES, 100), (scenes, _SPAQ_SCENES, 1)):
        for row in read_table(path, _IMAGE | dict.fromkeys(columns, ())) if path else ():
            _, values = by_image.setdefault(row["image name"].casefold(), (row["image name"], {}))
            for column in columns:
                if values.setdefault(column, value := row.number(column, 0, highest)) != value:
                    raise MumuError(f"{row}: {row['image name']} is listed before, with another {column}.")
    yield from by_image.values()


def live_scores(path: Path, report: Report) -> Iterator[tuple[str, Scores]]:
    native = path.is_dir() or path.suffix.lower() == ".mat"
    scores = _live_matrices(path if path.is_dir() else path.parent) if native else _live_table(path)
    if scores and max(mos for _, mos in scores) <= _MAX_DEVIATION:
        raise MumuError(
            f"No score in {path} is above {_MAX_DEVIATION}, but LIVE's MOS runs to 100. "
            "Are these its deviations, or scores on another scale?"
        )
    for image, mos in scores:
        if _PRACTICE_IMAGE.fullmatch(image):
            report("practice image, left out", image, "shown to train the raters")
        else:
            yield image, {"mos": mos}


def _live_matrices(folder: Path) -> list[tuple[str, float]]:
    scipy_io = require("scipy.io", "data")
    folder = folder / "Data" if (folder / "Data").is_dir() else folder
    columns = []
    for name in ("AllImages_release", "AllMOS_release"):
        try:
            with (folder / f"{name}.mat").open("rb") as file:
                columns.append(scipy_io.loadmat(file, squeeze_me=True)[name].ravel().tolist())
        except (
            OSError,
            ValueError,
            KeyError,
            IndexError,
            NotImplementedError,
            scipy_io.matlab.MatReadError,
        ) as error:
            raise MumuError(
                f"Cannot read {name} from {folder / name}.mat: {error}. Name the release's Data folder."
            ) from error
    if len(columns[0]) != len(columns[1]):
        raise MumuError(f"{folder} lists {len(columns[0])} images, but {len(columns[1])} scores.")
    return [(str(image).strip(), float(mos)) for image, mos in zip(*columns, strict=True)]


def _live_table(path: Path) -> list[tuple[str, float]]:
    """An export with a MOS column, or without a header: the name, then the MOS and its deviation."""
    for grid in read_grids(path):
        rows = [(line, list(filter(None, cells))) for line, cells in grid]
        if any(cell.lower() == "mos" for _, cells in rows for cell in cells):
            return [
                (row["image name"], row.number("mos", 0, 100))
                for row in read_table(path, _IMAGE | {"mos": ()})
            ]
        rows = [
            (line, cells)
            for line, cells in rows
            if Path(cells[0]).suffix.lower() in IMAGE_SUFFIXES and cells[1:]
        ]
        if rows:
            return _unnamed_columns(path, rows)
    raise MumuError(f"{path} has no rows of an image name and its MOS. Is it the right file?")


def _unnamed_columns(path: Path, rows: list[tuple[int, list[str]]]) -> list[tuple[str, float]]:
    width = len(rows[0][1])
    for line, cells in rows:
        if len(cells) != width or width > 3:
            raise MumuError(
                f"{path}, row {line}: expected a name, a MOS and perhaps its deviation, not {cells}."
            )
    mark = decimal_mark(cell for _, cells in rows for cell in cells[1:])
    # Deviations stay near 20 on a scale of 100, so the larger column is the MOS.
    mos = max(range(1, width), key=lambda at: sum(parse_number(cells[at], mark) or 0 for _, cells in rows))
    return [
        (cells[0], Row(path, line, {"MOS": cells[mos]}, {"MOS": mark}).number("MOS", 0, 100))
        for line, cells in rows
    ]
