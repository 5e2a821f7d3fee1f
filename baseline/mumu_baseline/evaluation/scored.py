"""One model's predictions, costs and scores on a split. Each is kept in the cache as it is made."""

import gc
import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from mumu_baseline.evaluation.constant import blind_answers
from mumu_baseline.evaluation.models import Model, PackagedModel
from mumu_baseline.runs import digest_of
from mumu_baseline.submission.measuring import declared_figures, measure
from mumu_ingestion import RunError
from mumu_scoring.common.atomic import remove, scratch_folder, swap_folder, write_json
from mumu_scoring.common.errors import MumuError, SubmissionError, listed
from mumu_scoring.common.files import file_stamp
from mumu_scoring.common.progress import Progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.common.textfiles import read_json
from mumu_scoring.metrics.bootstrap import interval, resample_scores
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.predictions import ModelInfo, Prediction
from mumu_scoring.reference.preparing import prepare_reference
from mumu_scoring.reference.stored import SKIPPABLE, Reference
from mumu_scoring.report.files import DETAILS_FILE, write_result
from mumu_scoring.report.gallery import gallery
from mumu_scoring.rules import Rules
from mumu_scoring.scoring import score_predictions, score_validated
from mumu_scoring.split import Split
from mumu_scoring.submission.checks import check_contents
from mumu_scoring.submission.collapse import collapse_warnings
from mumu_scoring.submission.columns import collect
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.predicting import (
    check_unreadable,
    empty_prediction,
    finished_predictions,
    missing_images,
    recording_predictions,
)
from mumu_scoring.text_rules import shorten_caption
from mumu_scoring.version import __version__

logger = logging.getLogger(__name__)

COSTS = ("efficiency", *ModelInfo.__struct_fields__)
COSTS_NOTE = "Its costs"
"""How the note on one model's costs begins."""
_STATS_FILE, _SAMPLES_FILE = "stats.npz", "samples.npz"


def _cache(*parts: str) -> Path:
    return cache_folder().joinpath("evaluations", *parts)


@dataclass(frozen=True)
class Bench:
    """A split, ready to score on."""

    split: Split
    reference: Reference
    images: dict[str, Path]
    allow_unreadable: bool
    progress: Progress

    @classmethod
    def prepare(
        cls, split: Split, rules: Rules, skip: Collection[str], allow_unreadable: bool, progress: Progress
    ) -> "Bench":
        folder = _cache("references", digest_of(str(split.folder.resolve()), sorted(skip), rules))
        reference = prepare_reference(split.folder, folder, rules=rules, skip=skip, progress=progress)
        images = {record.image_id: split.image_path(record) for record in split.records()}
        return cls(split, reference, images, allow_unreadable, progress)

    @cached_property
    def digest(self) -> str:
        stamps = [path.is_file() and file_stamp(path) for path in self.images.values()]
        # NumPy does not promise the same draws from one version to the next.
        return digest_of(self.reference.digest, stamps, self.allow_unreadable, np.__version__)

    @cached_property
    def constant(self) -> dict[str, float]:
        """What an answer scores that does not look at the image."""
        path = _cache("blind", f"{digest_of(__version__, self.reference.digest)}.json")
        with suppress(MumuError, OSError):
            return read_json(path)
        answers = blind_answers(list(self.split.records()), self.reference)
        scores = score_predictions(answers, self.reference, skip=SKIPPABLE).scores
        write_json(path, scores := {name: scores[name] for name in scores if name != "captioning"})
        return scores


@dataclass(frozen=True)
class Scored:
    model: Model
    bench: Bench

    @cached_property
    def _work(self) -> Path:
        """What was kept for earlier weights or code at the same path is of no more use."""
        home = _cache("models", digest_of(str(self.model.path.resolve())))
        version = home / digest_of(__version__, self.model.stamps())
        for other in set(home.glob("*")) - {version}:
            remove(other)
        return version / digest_of(self.model.changes)

    @property
    def _journal(self) -> Path:
        return self._work / digest_of(str(self.bench.split.folder.resolve()), self.bench.reference.rules)

    @cached_property
    def folder(self) -> Path:
        """With the files that `mumu score` writes."""
        folder = self._work / self.bench.digest
        if (folder / _SAMPLES_FILE).is_file():
            logger.info("%s is unchanged since it was last scored on these images.", self.model.path)
            return folder
        unreadable = self._predict_missing()
        check_unreadable(unreadable, len(self.bench.images), self.bench.allow_unreadable)
        with scratch_folder(folder) as scratch:
            self._score(unreadable, scratch)
            swap_folder(scratch, folder)
        return folder

    @cached_property
    def details(self) -> dict:
        return read_json(self.folder / DETAILS_FILE)

    @cached_property
    def stats(self) -> PerImageStats:
        return PerImageStats.load(self.folder / _STATS_FILE)

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        """Its scores on draws of the images, which are the same for every model."""
        with np.load(self.folder / _SAMPLES_FILE, allow_pickle=False) as stored:
            return dict(stored)

    def predictions(self, names: Collection[str]) -> Iterator[Prediction]:
        waiting = {name: self.bench.images[name] for name in names}
        for prediction in finished_predictions(self._journal, dict(waiting)):
            del waiting[prediction.image_id]
            yield prediction
        yield from map(empty_prediction, waiting)

    def _predict_missing(self) -> list[str]:
        images, unreadable = self.bench.images, []
        if not (missing := missing_images(self._journal, images)):
            return []
        with (
            recording_predictions(self._journal, images) as record,
            closing(self.model.predict(missing)) as answers,
        ):
            for done, (name, answer) in enumerate(zip(missing, answers, strict=True), start=1):
                if isinstance(answer, str):
                    logger.warning("%s", answer)
                    unreadable.append(name)
                else:
                    record(self._legal(answer))
                self.bench.progress(
                    f"Predicting with {self.model.path}", len(images) - len(missing) + done, len(images)
                )
        return unreadable

    def _legal(self, prediction: Prediction) -> Prediction:
        """A long caption is cut, as packing does. Any other fault stops the work now, and not at its end."""
        rules, findings = self.bench.reference.rules, Findings()
        limits = rules.limits.caption_tokens, rules.limits.caption_characters
        prediction.caption = shorten_caption(prediction.caption, *limits)
        check_contents(collect([prediction]), rules, findings)
        if findings.faults:
            faults = "\n".join(map(str, findings.faults.values())).replace("predictions[0]", "The prediction")
            raise SubmissionError(f"{self.model.path} broke the rules.\n{faults}")
        return prediction

    def _costs(self, readable: list[Path]) -> tuple[ModelInfo | None, str]:
        """The three figures, and a note on where they are from."""
        path = self._work / "costs.json"
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=tuple[ModelInfo, str])
        if declared := self.model.declared_costs(self.bench.reference.rules):
            return declared, f"{COSTS_NOTE} are those that it declares."
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        if isinstance(self.model, PackagedModel):
            logger.info("%s declares no costs, so its own code runs to measure them.", self.model.path)
        try:
            with self.model.package() as folder:
                profile = measure(folder, readable)
        except RunError as error:
            return None, f"{COSTS_NOTE} could not be measured, so there is no E and no final score. {error}"
        costs = declared_figures(profile), f"{COSTS_NOTE} were measured on {profile.device}."
        write_json(path, msgspec.to_builtins(costs))
        return costs

    def _score(self, unreadable: list[str], folder: Path) -> None:
        bench, reference = self.bench, self.bench.reference
        costs, origin = self._costs([path for name, path in bench.images.items() if name not in unreadable])
        submission = collect(self.predictions(bench.images), costs)
        result = score_validated(submission, reference, progress=bench.progress)
        notes = [f"Unreadable, and so predicted as empty: {listed(unreadable)}."] * bool(unreadable)
        result = replace(result, notes=[*result.notes, *notes, origin])
        (samples,) = resample_scores([result], reference)
        write_result(
            result,
            reference,
            folder,
            collapse_warnings(submission),
            gallery(result, submission, reference, bench.images),
            submission=submission,
            constant=bench.constant,
            intervals={
                n: interval(score, samples[n]) for n, score in result.scores.items() if n not in COSTS
            },
        )
        result.evidence.save(folder / _STATS_FILE)
        np.savez(folder / _SAMPLES_FILE, allow_pickle=False, **samples)
