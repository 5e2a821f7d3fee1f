"""Scores before and after training, and what each mechanism adds. `train`, `pack` and `evaluate` resume."""

import logging
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import mumu_baseline
from mumu.ablation.mechanisms import Mechanism
from mumu.ablation.report import Effect, Estimate, Findings
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.config import Config, as_json, changed
from mumu_baseline.evaluation.comparison import Evaluated
from mumu_baseline.evaluation.evaluating import Variant
from mumu_baseline.evaluation.predicting import open_model
from mumu_baseline.evaluation.scoring import Evaluator, cached_reference
from mumu_baseline.runs import RUN_FILE, digest_of
from mumu_data import Challenge
from mumu_scoring.common.atomic import atomic_file, write_text
from mumu_scoring.common.outputs import SharedFolderKind, json_has
from mumu_scoring.common.progress import Progress
from mumu_scoring.predictions import ModelInfo
from mumu_scoring.reference.stored import SKIPPABLE
from mumu_scoring.report.files import RESULTS
from mumu_scoring.rules import Rules
from mumu_scoring.split import Split
from mumu_scoring.submission.package import PREDICTIONS_FILE

logger = logging.getLogger(__name__)

MARK_FILE = ".study"
STUDY = SharedFolderKind(
    "study",
    # The first release left no mark, but a study's folder always had one of the other two.
    lambda folder: (
        (folder / MARK_FILE).exists()
        or (folder / "challenge.inputs").exists()
        or json_has(folder / "run" / RUN_FILE, "plan")
    ),
)


@dataclass(frozen=True)
class Study:
    config: Config
    data: Challenge
    rules: Rules
    skip: tuple[str, ...]
    folder: Path
    progress: Progress

    @property
    def test(self) -> Split:
        return self.data.split("public_test")

    def run(self, mechanisms: Sequence[Mechanism]) -> Findings:
        # First, so that a missing metric stops the study before the training and not after it.
        reference = cached_reference(self.test, self.rules, self.skip, self.progress)
        run = self._train(self.config, "run")
        trained = Variant(self._pack(run), name="after")
        untrained = changed(self.config, {"train": {"steps": 0}, "predict": {"boxes": "auto"}})
        pairs = {mechanism: self._pair(mechanism) for mechanism in mechanisms}
        variants = [open_model(variant.path, variant.changes) for pair in pairs.values() for variant in pair]
        Evaluator(self.test, reference, progress=self.progress).predict_variants(variants)
        before, after = self._evaluate(
            [Variant(self._train(untrained, "untrained"), name="before"), trained],
            "training",
            with_costs=True,
        )
        for name in RESULTS.members:
            with atomic_file(self.folder / "scores" / name) as scratch:
                shutil.copyfile(self.folder / "reports" / "training" / after.name / name, scratch)
        return Findings(
            model=open_checkpoint(run).settings.base_model,
            generated=reference.generated,
            caveats=reference.caveats,
            images=len(reference.image_ids),
            novel_categories=sum(category.novel for category in reference.categories),
            scored_tags=reference.scored_tag_count,
            all_tags=len(self.rules.tag_labels),
            image_text_model=None if "clipscore" in reference.skipped else self.rules.captioning.clip.model,
            model_info=ModelInfo(*(after.scores[name] for name in ModelInfo.__struct_fields__)),
            before=_estimates(before),
            after=_estimates(after),
            effects=[self._effect(mechanism, pair) for mechanism, pair in pairs.items()],
        )

    def _pair(self, mechanism: Mechanism) -> list[Variant]:
        with_it, without = mechanism.configs(self.config, [c for c in self.test.categories if c.novel])
        return [self._variant(without, "without"), self._variant(with_it, "with")]

    def _effect(self, mechanism: Mechanism, pair: list[Variant]) -> Effect:
        logger.info("Measuring the mechanism %s.", mechanism.name)
        skip = () if "cider" in mechanism.scores else SKIPPABLE
        _, evaluated = self._evaluate(pair, mechanism.name, skip=skip)
        gains = {
            name: Estimate(gap.value, gap.low, gap.high)
            for name, gap in evaluated.differences.items()
            if name in mechanism.scores and any((gap.value, gap.low, gap.high))
        }
        return Effect(mechanism.name, mechanism.title, mechanism.is_on(self.config), gains)

    def _variant(self, config: Config, name: str) -> Variant:
        """Configs that differ only in how they predict share the main run."""
        options, usual = as_json(config.predict), as_json(self.config.predict)
        if changed(config, {"predict": usual}) != self.config:
            return Variant(self._train(config, f"variants/{digest_of(config)[:12]}"), name=name)
        return Variant(self.folder / "run", {k: v for k, v in options.items() if v != usual[k]}, name)

    def _train(self, config: Config, name: str) -> Path:
        training, validation = (self.data.split(split).folder for split in ("train", "validation"))
        return mumu_baseline.train(
            config,
            training,
            self.folder / name,
            validation=validation,
            rules=self.rules,
            progress=self.progress,
        ).folder

    def _pack(self, run: Path) -> Path:
        """Write submission.zip, and return its predictions, which then need not be made again."""
        submission, stamp = self.folder / "submission.zip", self.folder / "submission.inputs"
        inputs = digest_of(open_checkpoint(run).fingerprint, self.test.fingerprint(self.progress))
        if not (submission.is_file() and stamp.is_file() and stamp.read_text() == inputs):
            mumu_baseline.pack(run, self.test.folder, submission, progress=self.progress)
            write_text(stamp, inputs)
        with zipfile.ZipFile(submission) as archive:
            return Path(archive.extract(PREDICTIONS_FILE, self.folder))

    def _evaluate(
        self, models: list[Variant], name: str, *, skip: Sequence[str] = (), with_costs: bool = False
    ) -> list[Evaluated]:
        return mumu_baseline.evaluate(
            models,
            self.test.folder,
            self.folder / "reports" / name,
            skip={*self.skip, *skip},
            rules=self.rules,
            with_costs=with_costs,
            progress=self.progress,
        ).models


def _estimates(model: Evaluated) -> dict[str, Estimate]:
    return {name: Estimate(x, *model.intervals.get(name, (x, x))) for name, x in model.scores.items()}
