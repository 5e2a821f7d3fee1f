"""Random access to a split of any size. The rows are checked once, cached, and read from disk."""

import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from mumu_baseline.data.joining import JoinedSplit, join_splits
from mumu_baseline.data.model_labels import model_tags
from mumu_baseline.runs import digest_of
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.cache import cached_folder
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.common.textfiles import read_json
from mumu_scoring.rules import Rules
from mumu_scoring.split import ANNOTATIONS_FILE, Record, Split, load_split

TASKS = ("tags", "detect", "caption")
NO_SOURCE = "unnamed"
_INDEX_FORMAT = 3
_SUMMARY_FILE = "index.json"
_DECODER = msgspec.msgpack.Decoder(Record)

Rows = Iterable[tuple[Record, int]]
"""Each with a number that the rows of one photo share."""


@dataclass(frozen=True)
class SplitIndex:
    split: Split
    folder: Path
    digest: str
    """Of the labels alone."""
    sources: list[str]
    tag_counts: np.ndarray
    """[4, tags]: how often each tag is present and how often it was checked, by people and then by models."""

    @property
    def parts(self) -> Sequence[Split]:
        return self.split.parts if isinstance(self.split, JoinedSplit) else [self.split]

    @cached_property
    def _columns(self) -> np.ndarray:
        """[rows + 1, 4]: where each row starts, bits for the tasks that it has, its source and its photo."""
        return np.load(self.folder / "columns.npy", mmap_mode="r")

    def __getstate__(self) -> dict[str, object]:
        # A loader's worker maps the file itself, instead of getting a copy.
        return {key: value for key, value in self.__dict__.items() if key != "_columns"}

    def __len__(self) -> int:
        return len(self._columns) - 1

    def record(self, row: int) -> Record:
        start, stop = self._columns[row : row + 2, 0].tolist()
        with (self.folder / "rows.msgpack").open("rb", buffering=0) as file:
            file.seek(start)
            return _DECODER.decode(file.read(stop - start))

    def part_of(self, record: Record) -> int:
        return int(record.image_id.partition("/")[0]) if isinstance(self.split, JoinedSplit) else 0

    def labelled(self, task: str, *, by_models_too: bool = False) -> np.ndarray:
        """A mask of the rows that have labels for `task`."""
        bits = (1 | by_models_too << len(TASKS)) << TASKS.index(task)
        return (self._columns[:-1, 1] & bits) > 0

    def from_source(self, source: str) -> np.ndarray:
        return self._columns[:-1, 2] == self.sources.index(source)

    def same_photos(self, rows: np.ndarray) -> np.ndarray:
        """A mask of these rows, and of those of other splits that have the same image ids."""
        photos = self._columns[:-1, 3]
        return np.isin(photos, photos[rows])


def labels_digest(split: Split) -> str:
    return digest_of(fingerprint(split.folder / ANNOTATIONS_FILE), split.categories)


def digests_with_origins(split: Split) -> set[str]:
    """Two splits that share one of these have the same photos."""
    return {labels_digest(split), *(split.info.labelling.origins if split.info.labelling else ())}


def index_split(folders: Path | Sequence[Path], rules: Rules, progress: Progress = no_progress) -> SplitIndex:
    """Several splits are indexed as one."""
    parts = [load_split(folder) for folder in ([folders] if isinstance(folders, Path) else folders)]
    digests, locations = list(map(labels_digest, parts)), [str(part.folder.resolve()) for part in parts]
    if repeated := [path for path in locations if locations.count(path) > 1]:
        raise MumuError(f"{repeated[0]} is given twice. To draw it more often, set train.sources.")
    if len(parts) == 1:
        split, digest, locations = parts[0], digests[0], []
    else:
        split, digest = join_splits(parts), digest_of(digests)
    rows = (
        (record, zlib.crc32(record.image_id.partition("/")[2].encode()) if locations else row)
        for row, record in enumerate(split.records(rules))
    )
    cached = cache_folder() / "splits" / digest_of(_INDEX_FORMAT, digest, rules.tags, locations)
    cached_folder(cached, lambda folder: _write_index(split, rows, rules, folder, progress))
    summary = read_json(cached / _SUMMARY_FILE)
    return SplitIndex(split, cached, digest, summary["sources"], np.array(summary["tag_counts"]))


def _write_index(split: Split, rows: Rows, rules: Rules, folder: Path, progress: Progress) -> None:
    encode = msgspec.msgpack.Encoder().encode
    columns, offset = array("q"), 0
    sources: dict[str, int] = {}
    # Few distinct combinations of tags occur, and counting those is far quicker than counting each tag.
    combinations: Counter[bytes] = Counter()
    counts = np.zeros((4, len(rules.tag_labels)), dtype=np.int64)
    with (folder / "rows.msgpack").open("wb") as file:
        for row, (record, photo) in enumerate(rows, start=1):
            tagged = bool(record.tags) and any(labels is not None for labels in (record.tags or {}).values())
            tasks = tagged | (record.objects is not None) << 1 | bool(record.captions) << 2
            if added := record.model_labels:
                tasks |= bool(added.tags) << 3 | bool(added.boxes) << 4 | bool(added.caption) << 5
                confidences, _ = model_tags(record, rules)
                counts[2:] += [confidences >= 0.5, confidences >= 0]
            source = sources.setdefault(record.source or NO_SOURCE, len(sources))
            columns.extend((offset, tasks, source, photo))
            offset += file.write(encode(record))
            if tagged:
                combinations[encode((record.tags, record.unchecked_tags))] += 1
            if row % 20_000 == 0:
                progress("Indexing the split", row, 0)
    if not columns:
        raise MumuError(f"{split.folder / ANNOTATIONS_FILE} holds no images.")
    columns.extend((offset, 0, 0, 0))
    np.save(folder / "columns.npy", np.frombuffer(columns, dtype=np.int64).reshape(-1, 4))
    for combination, times in combinations.items():
        targets = tag_targets(Record("-", "-", 1, 1, *msgspec.msgpack.decode(combination)), rules)
        counts[:2] += times * np.stack([targets == 1, targets >= 0])
    write_json(folder / _SUMMARY_FILE, {"sources": list(sources), "tag_counts": counts.tolist()})


def tag_targets(record: Record, rules: Rules) -> np.ndarray:
    """For each tag: 1 if present, 0 if absent, and -1 if nobody checked."""
    checked = record.checked_tags(rules)
    return np.array([checked.get(tag, -1) for tag in rules.tag_labels], dtype=np.int8)
