"""Scores before and after training, and what each mechanism adds, on held-out images."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

import mumu_scoring
from mumu_baseline.config import Config
from mumu_baseline.evaluation import predict_split
from mumu_baseline.features import file_stamp
from mumu_baseline.mechanisms import Mechanism
from mumu_baseline.packing import pack
from mumu_baseline.runs import BEST_FILE, Run, digest_of
from mumu_baseline.runtime.settings import Options, Term
from mumu_baseline.training.loop import train
from mumu_scoring import Prediction, Reference, Result, Rules
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.progress import Progress
from mumu_scoring.metrics.bootstrap import gap_interval, interval, resample_scores
from mumu_scoring.reference.stored import SKIPPABLE
from mumu_scoring.report.files import write_result
from mumu_scoring.split import ANNOTATIONS_FILE, Split

logger = logging.getLogger(__name__)

ABLATION_FORMAT = 1
_CAPTION_SCORES = ("captioning", "cider", "spice", "clipscore")


class Estimate(msgspec.Struct, frozen=True):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class Effect(msgspec.Struct, frozen=True):
    name: str
    title: str
    on: bool
    """Whether the config has it on."""
    gains: dict[str, Estimate]
    """Only the scores whose inputs the mechanism changed."""


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = ABLATION_FORMAT
    model: str
    generated: bool
    images: int
    novel_categories: int
    image_text_model: str | None
    model_info: mumu_scoring.ModelInfo | None
    before: dict[str, Estimate]
    after: dict[str, Estimate]
    effects: list[Effect]


def _estimate(score: float, samples: np.ndarray) -> Estimate:
    return Estimate(score, *interval(score, samples))


def _gain(gap: float, differences: np.ndarray) -> Estimate:
    return Estimate(gap, *gap_interval(gap, differences))


@dataclass(frozen=True)
class Study:
    """Runs and predictions are kept in `folder`, so that a stopped study goes on where it was."""

    config: Config
    training: Split
    validation: Split
    test: Split
    rules: Rules
    skip: tuple[str, ...]
    folder: Path
    progress: Progress

    def conduct(self, chosen: Sequence[Mechanism]) -> Findings:
        # First, so that a missing metric stops the study before the training and not after it.
        reference = mumu_scoring.prepare_reference(
            self.test.folder,
            self.folder / "reference",
            rules=self.rules,
            skip=self.skip,
            progress=self.progress,
        )
        run = self._run(self.config)
        after = mumu_scoring.score_submission(self._submission(run), reference, skip=self.skip)
        write_result(after, reference, self.folder / "scores")
        logger.info("Predicting with the model before training.")
        untrained = self._predictions(run, [self.config.predict], adapted=False)[0]
        before = mumu_scoring.score_predictions(
            untrained, reference, model_info=after.model_info, skip=self.skip
        )
        estimates = [
            {name: _estimate(value, samples[name]) for name, value in result.scores.items()}
            for result, samples in zip(
                (before, after), resample_scores((before, after), reference), strict=True
            )
        ]
        novel = [Term(name=c.name, synonyms=c.synonyms) for c in self.test.categories if c.novel]
        return Findings(
            model=run.model_name,
            generated=reference.generated,
            images=len(reference.image_ids),
            novel_categories=len(novel),
            image_text_model=None if "clipscore" in self.skip else self.rules.captioning.clip.model,
            model_info=after.model_info,
            before=estimates[0],
            after=estimates[1],
            effects=self._effects(chosen, novel, reference),
        )

    def _run(self, config: Config) -> Run:
        """Configs that differ only in how they predict share one run."""
        is_main = (config.model, config.train) == (self.config.model, self.config.train)
        folder = self.folder / (
            "run" if is_main else f"variants/{digest_of(config.model, config.train)[:12]}"
        )
        config = self.config if is_main else config
        return train(
            config,
            self.training.folder,
            folder,
            validation=self.validation.folder,
            rules=self.rules,
            progress=self.progress,
        )

    def _submission(self, run: Run) -> Path:
        path = self.folder / "submission.zip"
        if not path.is_file() or path.stat().st_mtime_ns < (run.folder / BEST_FILE).stat().st_mtime_ns:
            pack(run.folder, self.test.folder, path, progress=self.progress)
        return path

    def _predictions(
        self, run: Run, variants: list[Options], *, adapted: bool = True
    ) -> list[list[Prediction]]:
        inputs = [file_stamp(path) for path in (run.folder / BEST_FILE, self.test.folder / ANNOTATIONS_FILE)]
        files = {
            each: self.folder / "predictions" / f"{digest_of(inputs, adapted, each)}.json"
            for each in variants
        }
        if missing := [options for options, path in files.items() if not path.is_file()]:
            found = predict_split(run, self.test, missing, adapted=adapted, progress=self.progress)
            for options, predictions in zip(missing, found, strict=True):
                with atomic_file(files[options]) as scratch:
                    scratch.write_bytes(msgspec.json.encode(predictions))
        return [msgspec.json.decode(files[each].read_bytes(), type=list[Prediction]) for each in variants]

    def _effects(self, chosen: Sequence[Mechanism], novel: list[Term], reference: Reference) -> list[Effect]:
        pairs = [mechanism.configs(self.config, novel) for mechanism in chosen]
        by_weights: dict[str, list[Config]] = {}
        for config in (config for pair in pairs for config in pair):
            by_weights.setdefault(digest_of(config.model, config.train, config.predict.precision), []).append(
                config
            )
        answers: dict[str, list[Prediction]] = {}
        for number, configs in enumerate(by_weights.values(), start=1):
            logger.info("Model %d of %d for the table of mechanisms.", number, len(by_weights))
            found = self._predictions(self._run(configs[0]), [config.predict for config in configs])
            answers |= zip(map(digest_of, configs), found, strict=True)
        scorer = _Scorer(reference, self.test, self.skip)
        return [
            Effect(
                each.name,
                each.title,
                each.is_on(self.config),
                scorer.gains(*(answers[digest_of(c)] for c in pair)),
            )
            for each, pair in zip(chosen, pairs, strict=True)
        ]


class _Scorer:
    def __init__(self, reference: Reference, test: Split, skip: tuple[str, ...]) -> None:
        self._reference, self._skip = reference, skip
        self._captioned = {record.image_id for record in test.records() if record.captions}
        self._results: dict[str, Result] = {}

    def _score(self, predictions: list[Prediction], skip: tuple[str, ...]) -> Result:
        key = digest_of(predictions, skip)
        if key not in self._results:
            self._results[key] = mumu_scoring.score_predictions(predictions, self._reference, skip=skip)
        return self._results[key]

    def gains(self, with_it: list[Prediction], without: list[Prediction]) -> dict[str, Estimate]:
        """Paired differences: both sides are scored on the same draws of images."""

        def differ(field: str) -> bool:
            first, second = ({p.image_id: getattr(p, field) for p in side} for side in (with_it, without))
            scored = self._captioned if field == "caption" else first
            return any(first[image_id] != second[image_id] for image_id in scored)

        names = [
            *["tagging"] * differ("tags"),
            *["detection", "map_base", "map_novel"] * differ("detections"),
            *_CAPTION_SCORES * differ("caption"),
        ]
        results = [
            self._score(side, self._skip if differ("caption") else SKIPPABLE) for side in (with_it, without)
        ]
        first, second = resample_scores(results, self._reference)
        return {
            name: _gain(results[0].scores[name] - results[1].scores[name], first[name] - second[name])
            for name in names
            if name in first
        }
