"""A submission's statistics for each image, from which every score and every resample is computed."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from mumu_scoring.metrics.matching import Matches
from mumu_scoring.metrics.tagging import f1_by_label
from mumu_scoring.reference.stored import Reference

_CAPTION_PREFIX = "caption_"


@dataclass(frozen=True)
class PerImageStats:
    scored: np.ndarray
    """Whether each image of the reference was predicted."""
    tags: np.ndarray
    matches: Matches
    captions: dict[str, np.ndarray]
    """Each caption metric's value for each image, NaN where it has none."""

    def f1(self, reference: Reference, weights: np.ndarray) -> np.ndarray:
        return f1_by_label(self.tags, reference.truth.tags, weights)

    def caption_means(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        means = {}
        for metric, values in self.captions.items():
            known = ~np.isnan(values)
            counts = weights[known].sum(axis=0)
            sums = values[known] @ weights[known]
            means[metric] = np.divide(sums, counts, out=np.full(counts.shape, np.nan), where=counts > 0)
        return means

    def save(self, path: Path) -> None:
        arrays = {_CAPTION_PREFIX + metric: values for metric, values in self.captions.items()}
        with path.open("wb") as file:
            np.savez(
                file, allow_pickle=False, scored=self.scored, tags=self.tags, **vars(self.matches), **arrays
            )

    @classmethod
    def load(cls, path: Path) -> "PerImageStats":
        with np.load(path, allow_pickle=False) as stored:
            matches = Matches(**{field.name: stored[field.name] for field in fields(Matches)})
            names = [name for name in stored.files if name.startswith(_CAPTION_PREFIX)]
            captions = {name.removeprefix(_CAPTION_PREFIX): stored[name] for name in names}
            return cls(stored["scored"], stored["tags"], matches, captions)
