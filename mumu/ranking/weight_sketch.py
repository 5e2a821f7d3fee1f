"""Comparing models by the values of their weights.

A tensor is known by the histogram of its values' first six mantissa bits. That survives another name, file
format, shape, order, sign or floating-point precision, and a few rows more or less. Training moves values to
other bins, and the chi-squared distance of two histograms, per bin, estimates the share of values that moved.
"""

import hashlib
import heapq
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mumu.ranking.tensors import Tensor, read_tensors
from mumu_ingestion.weight_headers import STORED_SUFFIXES
from mumu_scoring.common.files import file_digest, is_litter, walk_files

_BINS = 64
_MIN_FILLED_BINS = 24  # Fewer mean a constant, a mask or a handful of values.
_MAX_TENSORS, _FIRST_TENSORS = 4096, 16
_MAX_MOVED_SHARE = 0.15
_CHANCE_DISTANCE = 8
_MAX_DISTANCE_OF_BIN = 4  # A row of padding fills one bin.
_MIN_FLOAT16 = 2.0**-14
# Rounds as float16 does, and then to bfloat16's seven bits. Ties there go to even, so the last is dropped.
_ROUNDING = 0x9000


class WeightSketch(NamedTuple):
    """One row for each tensor, the largest first."""

    histograms: np.ndarray  # (tensors, bins)
    sizes: np.ndarray  # (tensors,)

    def rows(self, chosen: np.ndarray | slice) -> "WeightSketch":
        return WeightSketch(self.histograms[chosen], self.sizes[chosen])


def sketch_weights(path: Path) -> WeightSketch:
    """Of a file, or of all that a folder holds."""
    files = [path / name for name in walk_files(path, skip=is_litter)] if path.is_dir() else [path]
    rows = heapq.nlargest(_MAX_TENSORS, _rows(files), key=lambda row: row[1])
    histograms = np.array([histogram for histogram, _ in rows], np.float64).reshape(-1, _BINS)
    return WeightSketch(histograms, np.array([size for _, size in rows], np.int64))


def _rows(files: Sequence[Path]) -> Iterator[tuple[np.ndarray, int]]:
    unread = {file for file in files if file.suffix.lower() in STORED_SUFFIXES}
    # Tensors that overlap could name the same bytes without end.
    budget = 4 * sum(file.stat().st_size for file in files)
    for file in files:
        with suppress(Exception):  # Parsers raise errors of every kind on another format.
            is_empty_archive = zipfile.is_zipfile(file)
            for tensor in read_tensors(file):
                is_empty_archive, budget = False, budget - len(tensor.data)
                if budget >= 0 and np.count_nonzero(histogram := _histogram(tensor)) >= _MIN_FILLED_BINS:
                    unread -= {file, tensor.file}
                    yield histogram, int(histogram.sum())
            if is_empty_archive:  # Such as training_args.bin.
                unread.discard(file)
    # A weights file in another format stands as one tensor, which only the same bytes match.
    for file in sorted(unread):
        if size := file.stat().st_size:
            noise = hashlib.shake_128(file_digest(file).encode()).digest(4096)
            yield _histogram(Tensor(noise, None, file)), size // 4 + 1


def _histogram(tensor: Tensor) -> np.ndarray:
    histogram = np.zeros(_BINS, np.int64)
    for values in tensor.chunks():
        if values.dtype == np.float32:
            bins = (values[np.abs(values) >= _MIN_FLOAT16].view(np.uint32) + _ROUNDING) >> 17
        else:
            bins = values[values != 0]
        histogram += np.bincount(bins % _BINS, minlength=_BINS)
    return histogram


def tensors_held(sought: WeightSketch, holder: WeightSketch) -> np.ndarray:
    """Whether `holder` has each tensor of `sought`, or consists of it."""
    if not len(holder.sizes):
        return np.zeros(len(sought.sizes), bool)
    ours, theirs = sought.histograms, np.vstack([holder.histograms, holder.histograms.sum(axis=0)])
    our_totals, their_totals = ours.sum(axis=1, keepdims=True), theirs.sum(axis=1, keepdims=True)
    affinity = np.sqrt(ours / our_totals) @ np.sqrt(theirs / their_totals).T
    nearest = ((1 - affinity) / (1 / our_totals + 1 / their_totals.T)).argmin(axis=1)
    theirs, ratio = theirs[nearest], np.sqrt(their_totals[nearest] / our_totals)
    distances = (ours * ratio - theirs / ratio) ** 2 / (ours + theirs).clip(1)
    allowed = _MAX_MOVED_SHARE * np.count_nonzero(ours + theirs, axis=1) + _CHANCE_DISTANCE
    return distances.clip(max=_MAX_DISTANCE_OF_BIN).sum(axis=1) <= allowed


class OwnWeights:
    """The tensors of an upload that no named public model has."""

    def __init__(self, sketch: WeightSketch, public: Sequence[WeightSketch]) -> None:
        is_public = np.zeros(len(sketch.sizes), bool)
        for model in public:
            is_public |= tensors_held(sketch, model)
        self._sketch = sketch.rows(~is_public)
        # Fine-tunings of a public model that nobody named share all but the tensors that they trained.
        self._min_share = 0.5 if 2 * sketch.sizes[is_public].sum() > sketch.sizes.sum() else 1

    def are_in(self, other: "OwnWeights") -> bool:
        # Most pairs end here, which keeps a hundred teams quick.
        if not tensors_held(self._sketch.rows(slice(_FIRST_TENSORS)), other._sketch).any():
            return False
        sizes = self._sketch.sizes
        return bool(sizes[tensors_held(self._sketch, other._sketch)].sum() >= self._min_share * sizes.sum())
