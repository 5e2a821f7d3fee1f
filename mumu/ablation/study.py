"""Scores before and after training, and what each mechanism adds, on held-out images."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

import mumu_scoring
from mumu.ablation.findings import Effect, Estimate, Findings
from mumu.ablation.gains import DETECTION_SCORES, PairedScorer
from mumu.ablation.mechanisms import NO_LANGUAGE, Mechanism
from mumu.ablation.report import as_markdown
from mumu_baseline.config import Config, changed
from mumu_baseline.evaluation.splits import predict_split
from mumu_baseline.runs import RUN_FILE, Run, digest_of
from mumu_baseline.runtime.settings import Category, PredictOptions
from mumu_baseline.submission.packing import pack
from mumu_baseline.training.loop import train
from mumu_scoring import Prediction, Reference, Rules
from mumu_scoring.common.atomic import atomic_file, write_json, write_text
from mumu_scoring.common.files import file_stamp
from mumu_scoring.common.images import find_images
from mumu_scoring.common.outputs import Inputs, SharedFolderKind, claim_output, json_has
from mumu_scoring.common.progress import Progress
from mumu_scoring.metrics.bootstrap import interval, resample_scores
from mumu_scoring.reference.stored import SKIPPABLE
from mumu_scoring.report.files import write_result
from mumu_scoring.report.gallery import gallery
from mumu_scoring.split import ANNOTATIONS_FILE, Split

logger = logging.getLogger(__name__)

RESULTS_FILE, _MARK_FILE = "results.md", ".study"
_STUDY = SharedFolderKind(
    "study",
    # The first release left no mark, but a study's folder always had one of the other two.
    lambda folder: (
        (folder / _MARK_FILE).exists()
        or (folder / "challenge.inputs").exists()
        or json_has(folder / "run" / RUN_FILE, "plan")
    ),
)


def _estimate(score: float, samples: np.ndarray) -> Estimate:
    return Estimate(score, *interval(score, samples))


def _weights_key(config: Config) -> str:
    return digest_of(config.model, config.train, config.heads)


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
    group_of: Callable[[str], str] | None = None
    """Images with the same group, such as a photo and its degraded copy, are resampled together."""

    @staticmethod
    @contextmanager
    def claim(folder: Path, inputs: Inputs) -> Iterator[None]:
        with claim_output(folder, _STUDY, inputs):
            (folder / _MARK_FILE).touch()
            yield

    def write(self, findings: Findings) -> str:
        """Write results.json and results.md, and return the second's text."""
        write_json(self.folder / "results.json", msgspec.to_builtins(findings))
        write_text(self.folder / RESULTS_FILE, text := as_markdown(findings))
        return text

    def run(self, chosen: Sequence[Mechanism], *, untrained: bool = True) -> Findings:
        # First, so that a missing metric stops the study before the training and not after it.
        reference = self._reference()
        run = self._trained(self.config)
        path = self._submission(run)
        after = mumu_scoring.score_submission(path, reference, skip=self.skip)
        examples = gallery(
            after,
            mumu_scoring.read_submission(path, rules=self.rules),
            reference,
            find_images(self.test.folder),
        )
        write_result(after, reference, self.folder / "scores", sections=examples)
        results = [after]
        if untrained:
            logger.info("Predicting with the model before training.")
            (before,) = self._predictions(run, [self.config.predict], adapted=False)
            results.append(
                mumu_scoring.score_predictions(before, reference, model_info=after.model_info, skip=self.skip)
            )
        resampled = resample_scores(results, reference, groups=self._groups(reference))
        estimates = [
            {name: _estimate(value, samples[name]) for name, value in result.scores.items()}
            for result, samples in zip(results, resampled, strict=True)
        ]
        novel = [Category(name=c.name, synonyms=c.synonyms) for c in self.test.categories if c.novel]
        return Findings(
            model=run.model_name,
            generated=reference.generated,
            images=len(reference.image_ids),
            novel_categories=len(novel),
            image_text_model=None if "clipscore" in self.skip else self.rules.captioning.clip.model,
            model_info=after.model_info,
            before=estimates[1] if untrained else {},
            after=estimates[0],
            effects=self._effects(chosen, novel, reference),
        )

    def detection_after(self, training: Split) -> dict[str, Estimate]:
        """The box head's scores when it learns from another split."""
        config, reference = changed(self.config, NO_LANGUAGE), self._reference()
        run = replace(self, training=training)._trained(config, training.folder.name)
        (predictions,) = self._predictions(run, [config.predict])
        result = mumu_scoring.score_predictions(predictions, reference, skip=SKIPPABLE)
        (samples,) = resample_scores([result], reference, groups=self._groups(reference))
        return {name: _estimate(result.scores[name], samples[name]) for name in DETECTION_SCORES}

    def _reference(self) -> Reference:
        out = self.folder / "reference"
        return mumu_scoring.prepare_reference(
            self.test.folder, out, rules=self.rules, skip=self.skip, progress=self.progress
        )

    def _groups(self, reference: Reference) -> dict[str, str] | None:
        return (
            {image_id: self.group_of(image_id) for image_id in reference.image_ids} if self.group_of else None
        )

    def _trained(self, config: Config, name: str = "") -> Run:
        """Configs that differ only in how they predict share one run."""
        is_main = not name and _weights_key(config) == _weights_key(self.config)
        folder = self.folder / ("run" if is_main else f"variants/{name}{_weights_key(config)[:12]}")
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
        if not path.is_file() or path.stat().st_mtime_ns < run.best_file.stat().st_mtime_ns:
            pack(run.folder, self.test.folder, path, progress=self.progress)
        return path

    def _predictions(
        self, run: Run, variants: list[PredictOptions], *, adapted: bool = True
    ) -> list[list[Prediction]]:
        inputs = [file_stamp(path) for path in (run.best_file, self.test.folder / ANNOTATIONS_FILE)]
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

    def _effects(
        self, chosen: Sequence[Mechanism], novel: list[Category], reference: Reference
    ) -> list[Effect]:
        pairs = [mechanism.configs(self.config, novel) for mechanism in chosen]
        by_weights: dict[str, list[Config]] = {}
        for config in (config for pair in pairs for config in pair):
            # A head's table holds the listed categories.
            listed = config.predict.categories if config.heads else ()
            by_weights.setdefault(
                digest_of(_weights_key(config), config.predict.precision, listed), []
            ).append(config)
        answers: dict[str, list[Prediction]] = {}
        for number, configs in enumerate(by_weights.values(), start=1):
            logger.info("Model %d of %d for the table of mechanisms.", number, len(by_weights))
            found = self._predictions(self._trained(configs[0]), [config.predict for config in configs])
            answers |= zip(map(digest_of, configs), found, strict=True)
        scorer = PairedScorer(reference, self._groups(reference), self.skip)
        return [
            Effect(
                each.name,
                each.title,
                each.is_on(self.config),
                scorer.gains(*(answers[digest_of(c)] for c in pair), only_boxes=each.only_box_head),
            )
            for each, pair in zip(chosen, pairs, strict=True)
        ]
