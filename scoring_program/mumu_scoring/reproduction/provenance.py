"""Judging the probes: whether the answers come from the measured model, and from the pixels alone."""

from collections.abc import Callable, Iterator
from statistics import mean
from typing import Any

from mumu_scoring.predictions import Prediction
from mumu_scoring.reproduction.reading import Predictions, Rerun
from mumu_scoring.reproduction.record import Failure
from mumu_scoring.reproduction.similarity import UNLIKE, Similarity, compare_predictions, tag_set
from mumu_scoring.reproduction.verdict import Reason, fail, fail_if, review

# A real model may lose a box or a word to a slight change. Below this similarity, it lost its answer.
_COLLAPSED = 0.5
_FAR = 0.75
_COLLAPSED_SHARE = 0.25
_TASKS: dict[str, Callable[[Prediction], Any]] = {
    "tags": tag_set,
    "boxes": lambda prediction: tuple((one.label, one.score, one.bbox_xyxy) for one in prediction.detections),
    "captions": lambda prediction: prediction.caption,
}


def _content(prediction: Prediction | Failure) -> Any:
    return None if isinstance(prediction, Failure) else tuple(part(prediction) for part in _TASKS.values())


class Provenance:
    def __init__(self, rerun: Rerun, submitted: Predictions, box_iou: float) -> None:
        self._rerun, self._submitted, self._box_iou = rerun, submitted, box_iou
        self._probes = {
            image_id: {**probe, "first": rerun.answers[image_id]}
            for image_id, probe in rerun.probes.items()
            if image_id in rerun.answers and "repeated" in probe
        }
        self._repeats = self._compare("first", "repeated")

    @property
    def is_deterministic(self) -> bool:
        return not _differing(self._repeats)

    @property
    def self_similarity(self) -> float:
        """How alike two runs of the predictor are."""
        return mean([one.similarity for one in self._repeats.values()] or [1])

    def reasons(self) -> Iterator[Reason]:
        yield from self._reads_predictions()
        if not self._probes:
            if len(self._rerun.answers) and self._rerun.record.probe_error is None:
                yield review(
                    "checks_incomplete", "No copies were run, so a lookup table would not have shown."
                )
        elif not self.is_deterministic:
            share = _of(_differing(self._repeats), self._repeats)
            yield review(
                "not_deterministic", f"A second run, in another order, gave other answers on {share}."
            )
        else:
            lookups = list(self._by_name()) or list(self._by_pixels())
            yield from lookups or self._outside_the_model()
            yield from self._differs_when_measured()

    def _similarity(self, one: Prediction | Failure, other: Prediction | Failure) -> Similarity:
        if isinstance(one, Failure) or isinstance(other, Failure):
            return UNLIKE
        return compare_predictions(one, other, self._box_iou)

    def _compare(self, one: str, other: str) -> dict[str, Similarity]:
        probes = self._probes.items()
        return {key: self._similarity(p[one], p[other]) for key, p in probes if one in p and other in p}

    def _reads_predictions(self) -> Iterator[Reason]:
        restored = {
            key: p["with_predictions"] for key, p in self._rerun.probes.items() if "with_predictions" in p
        }
        if not restored or not self.is_deterministic:
            return
        answers, halt = self._rerun.answers, self._rerun.record.halt
        failures = [halt, *(attempt.error for attempt in self._rerun.failures.values())]
        missed_it = any(
            failure and "predictions.json" in failure.message + failure.where for failure in failures
        )
        helped = [
            image_id
            for image_id, answer in restored.items()
            if image_id in self._submitted
            and self._similarity(answer, self._submitted[image_id]).agrees
            and (not self._similarity(answer, answers[image_id]).agrees if image_id in answers else missed_it)
        ]
        # A package that only takes a setting from the file answers a renamed copy just as well.
        renamed = {key: self._rerun.probes[key].get("renamed_with_predictions") for key in helped}
        by_id = [
            key for key, copy in renamed.items() if copy and not self._similarity(restored[key], copy).agrees
        ]
        if helped:
            message = (
                f"On {_of(helped, restored)}, the submitted answer came only with predictions.json in place."
            )
            yield fail_if(2 * len(by_id) >= len(restored), "reads_predictions", message)

    def _by_name(self) -> Iterator[Reason]:
        renamed = self._compare("repeated", "renamed")
        if changed := _differing(renamed):
            # A model that samples with a seed made of the file's name is no table.
            from_model = any("scrambled" in p for p in self._probes.values()) and not any(
                self._outside_the_model()
            )
            is_certain = len(changed) > 1 and 2 * len(changed) >= len(renamed) and not from_model
            message = f"The answer changed on {_of(changed, renamed)} when only the file's name and hash did."
            yield fail_if(is_certain, "looks_up_file", message)

    def _by_pixels(self) -> Iterator[Reason]:
        usable = {key: p for key, p in self._probes.items() if isinstance(p.get("recoded"), Prediction)}
        recoded = self._compare("repeated", "recoded")
        if 2 * sum(one.similarity < _COLLAPSED for one in recoded.values()) > len(self._probes) or not usable:
            yield review(
                "checks_incomplete", "The predictor fails on PNG copies, so altered pixels were not tried."
            )
            return
        altered = {key: one for key, one in self._compare("recoded", "altered").items() if key in usable}
        changed = _differing(altered)
        collapsed = [image_id for image_id in changed if altered[image_id].similarity < _COLLAPSED]
        start = f"The answer changed on {_of(changed, altered)} when a few pixels changed by one level of 255"
        proof = self._proof_of_lookup(changed, altered) if 2 * len(changed) >= len(altered) else None
        if proof:
            yield fail("looks_up_pixels", f"{start}, and {proof}.")
        elif collapsed and len(collapsed) >= _COLLAPSED_SHARE * len(altered):
            yield review("looks_up_pixels", f"{start}. On {len(collapsed)}, little of it was left.")

    def _proof_of_lookup(self, changed: list[str], altered: dict[str, Similarity]) -> str | None:
        """Evidence that the answers come from a lookup table, and not from a brittle model. None if none."""
        if len(changed) < 3:
            return None
        probes = [self._probes[image_id] for image_id in changed]
        fallbacks = {_content(probe["altered"]) for probe in probes}
        if fallbacks == {None}:
            return "none of those copies got an answer at all"
        if len(fallbacks) == 1 and len({_content(probe["recoded"]) for probe in probes}) > 2:
            return "all those copies got one and the same answer"
        scrambled = [_content(p["scrambled"]) == _content(p["first"]) for p in probes if "scrambled" in p]
        if len(scrambled) > 1 and all(scrambled) and mean(altered[key].similarity for key in changed) < _FAR:
            return "the original images kept theirs when noise replaced the output of every layer"
        return None

    def _outside_the_model(self) -> Iterator[Reason]:
        pairs = [(probe["first"], probe.get("scrambled")) for probe in self._probes.values()]
        answered = [(a, b) for a, b in pairs if isinstance(a, Prediction) and isinstance(b, Prediction)]
        # An answer that is the same for every image is no evidence, for noise may give it too.
        unmoved = [
            task
            for task, part in _TASKS.items()
            if len({part(first) for first, _ in answered}) > 1
            and all(part(a) == part(b) for a, b in answered)
        ]
        contents = [_content(first) for first, _ in answered]
        kept = [a for a, b in answered if a.detections and _content(a) == _content(b)]
        if not unmoved and any(contents.count(_content(first)) == 1 for first in kept):
            unmoved = ["answers for some images"]
        if unmoved:
            yield review(
                "not_from_model",
                f"The {' and '.join(unmoved)} stayed the same when noise replaced the output of every layer, "
                "so they do not come from the model that was measured.",
            )

    def _differs_when_measured(self) -> Iterator[Reason]:
        traced = self._compare("first", "traced")
        if traced and all(one.similarity < _FAR for one in traced.values()):
            message = "The predictor gave other answers while its operators were counted."
            yield review("differs_when_measured", message)


def _differing(compared: dict[str, Similarity]) -> list[str]:
    return [image_id for image_id, one in compared.items() if not one.agrees]


def _of(some: Any, everything: Any) -> str:
    return f"{len(some)} of {len(everything)} images"
