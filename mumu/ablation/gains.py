"""What one set of predictions gains over another, with intervals."""

import numpy as np

import mumu_scoring
from mumu.ablation.findings import Estimate
from mumu_baseline.runs import digest_of
from mumu_scoring import Prediction, Reference, Result
from mumu_scoring.metrics.bootstrap import gap_interval, resample_scores
from mumu_scoring.reference.stored import SKIPPABLE

DETECTION_SCORES = ("detection", "map_base", "map_novel")
_CAPTION_SCORES = ("captioning", "cider", "spice", "clipscore")


def _gain(gap: float, differences: np.ndarray) -> Estimate:
    return Estimate(gap, *gap_interval(gap, differences))


class PairedScorer:
    def __init__(self, reference: Reference, groups: dict[str, str] | None, skip: tuple[str, ...]) -> None:
        self._reference, self._groups, self._skip = reference, groups, skip
        self._captioned = {reference.image_ids[row] for row in reference.truth.captioned_rows.tolist()}
        self._results: dict[str, Result] = {}

    def score(self, predictions: list[Prediction], skip: tuple[str, ...]) -> Result:
        key = digest_of(predictions, skip)
        if key not in self._results:
            self._results[key] = mumu_scoring.score_predictions(predictions, self._reference, skip=skip)
        return self._results[key]

    def gains(
        self, with_it: list[Prediction], without: list[Prediction], *, only_boxes: bool = False
    ) -> dict[str, Estimate]:
        """Paired differences: both sides are scored on the same draws of images."""

        def differ(field: str) -> bool:
            if only_boxes and field != "detections":
                return False
            first, second = ({p.image_id: getattr(p, field) for p in side} for side in (with_it, without))
            scored = self._captioned if field == "caption" else first
            return any(first[image_id] != second[image_id] for image_id in scored)

        names = [
            *["tagging"] * differ("tags"),
            *DETECTION_SCORES * differ("detections"),
            *_CAPTION_SCORES * differ("caption"),
        ]
        results = [
            self.score(side, self._skip if differ("caption") else SKIPPABLE) for side in (with_it, without)
        ]
        first, second = resample_scores(results, self._reference, groups=self._groups)
        return {
            name: _gain(results[0].scores[name] - results[1].scores[name], first[name] - second[name])
            for name in names
            if name in first
        }
