"""The steps of a run, with its checkpoints and validations."""

import logging
import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache

import msgspec
import torch
from torch import Tensor

from mumu_baseline.assembly import Assembly, save_best
from mumu_baseline.feature_cache import FeatureCache
from mumu_baseline.processes import local_process_count
from mumu_baseline.runs import CHECKPOINT_FILE, Run, Validated, digest_of, load_run
from mumu_baseline.runtime import onednn
from mumu_baseline.runtime.backbones.base import ImageFeatures
from mumu_baseline.runtime.settings import BoxSource
from mumu_baseline.tasks.base import Sample, Task, head_task
from mumu_baseline.tasks.language import LanguageTask
from mumu_baseline.tasks.tags import TagTask
from mumu_baseline.training.feeding import default_workers, load_batches
from mumu_baseline.training.history import History, TensorBoardLogger, save_history
from mumu_baseline.training.inheriting import inherit
from mumu_baseline.training.mixing import SampleKey, Schedule
from mumu_baseline.training.objective import Objective
from mumu_baseline.training.optimizing import (
    cast_frozen_layers,
    lr_multiplier,
    make_accelerator,
    make_optimizer,
    training_precision,
)
from mumu_baseline.training.pace import Pace
from mumu_baseline.training.samples import GOOD_QUALITY, Samples, assumes_good_quality, degradable_tags
from mumu_baseline.training.starting import Data
from mumu_baseline.training.validation import Validator, unscored
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.split import Record

logger = logging.getLogger(__name__)

_MOST_UNREADABLE = 0.2
_DRAWS_BEFORE_JUDGING = 50
_STARTING_IMAGES = 32
# Reading the losses waits for the device, which costs nothing on a CPU.
_STEPS_BETWEEN_LOGS, _CPU_STEPS_BETWEEN_LOGS = 20, 1


class Trainer:
    def __init__(self, run: Run, assembly: Assembly, data: Data, progress: Progress) -> None:
        self.run, self.assembly, self.data, self.progress = run, assembly, data, progress
        self.config = train = run.config.train
        precision = training_precision(train)
        self.accelerator = make_accelerator(precision)
        model, settings, rules = assembly.model, assembly.settings, run.rules
        if train.checkpoint_activations:
            assembly.family.checkpoint_activations(model.backbone.network)
        if precision != "float32":
            cast_frozen_layers(model.backbone.network, getattr(torch, precision))
        elif self.accelerator.device.type == "cpu":
            onednn.use_if_quicker(model.backbone.network)
        cache = FeatureCache.of(run, settings.architecture, precision)
        self.tasks: dict[str, Task] = {
            "tag": TagTask(run, model, settings, data.index.tag_counts),
            "language": LanguageTask(run, model, settings),
            **{name: head_task(name)(run, model, settings) for name in settings.heads},
        }
        self.samples = Samples(
            data.index, rules, train, settings, self.tasks, cache, with_grid=model.needs_grid
        )
        records = [self._trained_labels(data.validation.record(row)) for row in data.validation_rows.tolist()]
        self.validator = Validator(
            data.validation.split,
            records,
            rules,
            self._learned_tags(),
            run.info.inherited_thresholds,
            self._box_sources(),
            cache,
        )
        model.to(self.accelerator.device)
        self.objective = Objective(model, self.tasks, cache, frozen_encoder=train.freeze_image_encoder)
        self.prepared, self.optimizer = self.accelerator.prepare(
            self.objective, make_optimizer(assembly, train)
        )
        self.lr_multiplier = lr_multiplier(run.info.plan.steps, train.warmup)
        self.history = History()
        self._unreadable: list[str] = []
        self._draws = 0

    @property
    def _teaches_generated_boxes(self) -> bool:
        return any(self.tasks["language"].weights.get(name) for name in ("detect", "ground"))

    def _box_sources(self) -> list[BoxSource]:
        if (chosen := self.run.config.predict.boxes) != "auto":
            return [chosen]
        if not self.run.info.heads:
            return ["generated"]
        # The head comes first, as it is the quickest.
        return ["head", "generated", "fused"] if self._teaches_generated_boxes else ["head"]

    def _trained_labels(self, record: Record) -> Record:
        """Validation leaves out a task whose loss has no weight."""
        if not (self._teaches_generated_boxes or self.run.info.heads):
            record = msgspec.structs.replace(record, objects=None, covers=None, absent=None, partial=None)
        return record if self.config.loss_weights.caption else msgspec.structs.replace(record, captions=None)

    def _learned_tags(self) -> list[str]:
        rules, train = self.run.rules, self.config
        taught = degradable_tags(rules, train) if train.tasks.tags else []
        taught += [GOOD_QUALITY] * assumes_good_quality(self.data.index, rules, train)
        counts = zip(rules.tag_labels, self.data.index.tag_counts[0], strict=True)
        return [
            f"{namespace}:{label}"
            for (namespace, label), present in counts
            if (train.loss_weights.tags and (present or (namespace == "quality" and label in taught)))
            or f"{namespace}:{label}" in self.run.info.inherited_thresholds
        ]

    def fit(self) -> History:
        if not self._resume():
            self._start()
        steps, done = self.run.info.plan.steps, len(self.history.losses)
        board = TensorBoardLogger(self.run.folder, done + 1) if self.accelerator.is_main_process else None
        batches, unlogged = self._batches(range(done, steps)), []
        pace = Pace(done, steps, self.run.info.plan.images_per_step)
        logs_every = _CPU_STEPS_BETWEEN_LOGS if self.accelerator.device.type == "cpu" else _STEPS_BETWEEN_LOGS
        try:
            for step in range(done + 1, steps + 1):
                unlogged.append(self._step(step, batches))
                self.progress("Training", step, steps)
                validates = step == steps or step % self.config.validate_every == 0
                saves = validates or step % self.config.checkpoint_every == 0
                if saves or step % logs_every == 0:
                    self._log_losses(unlogged, board)
                    unlogged.clear()
                    if board is not None and (line := pace.line(self.history.losses)):
                        logger.info("%s", line)
                if validates:
                    self._validate(step, board)
                if board is not None and saves:
                    self._save_checkpoint()
        finally:
            if board is not None:
                board.close()
        return self.history

    def _start(self) -> None:
        inherited, some_features = set(), cache(self._some_features)
        if init := self.run.info.init:
            logger.info("Starting from what %s has learned.", init)
            inherited = inherit(self.run, load_run(init), self.assembly, self.tasks, self.progress)
        for name, task in self.tasks.items():
            if name not in inherited:
                task.start(self.assembly.model, some_features, self.progress)

    def _some_features(self) -> list[ImageFeatures]:
        """Of a few images (with boxes or captions, if any has them), the same in every process."""
        pools = [pool for pool in self.data.pools if pool.task != "tags"] or self.data.pools
        keys = [
            SampleKey(row, pool.task, (0, 0, row))
            for pool in pools
            for row in pool.rows[:: math.ceil(len(pool.rows) * len(pools) / _STARTING_IMAGES)].tolist()
        ]
        with self.accelerator.autocast():
            return [self.objective.features([self.samples[key]])[0] for key in keys]

    def _batches(self, steps: range) -> Iterator[list[Sample]]:
        train, accelerator = self.config, self.accelerator
        schedule = Schedule(
            self.data.pools, train, steps, accelerator.process_index, accelerator.num_processes
        )
        workers = default_workers() if train.workers is None else train.workers
        image_bytes = 3 * self.assembly.settings.architecture.image_size**2
        if workers and self.samples.cache:
            image_bytes += sum(part.nbytes for part in self._blank_features() if part is not None)
        local_processes = local_process_count()
        return load_batches(self.samples, schedule, workers, local_processes * train.batch_size * image_bytes)

    def _blank_features(self) -> ImageFeatures:
        size = self.assembly.settings.architecture.image_size
        with torch.no_grad():
            return self.assembly.model.eval().encode(torch.zeros(1, 3, size, size, dtype=torch.uint8))[0]

    def _step(self, step: int, batches: Iterator[list[Sample]]) -> Tensor:
        """Returns each loss's sum and count, still on the device: nothing here waits for it."""
        train, accelerator = self.config, self.accelerator
        # Dropout follows from the step, so that no generator's state has to survive a kill.
        torch.manual_seed(int(digest_of(train.seed, step, accelerator.process_index)[:15], 16))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * self.lr_multiplier(step - 1)
        self.prepared.train()
        totals = torch.zeros(2, len(self.objective.weights), device=accelerator.device)
        for part in range(1, train.accumulation + 1):
            samples = next(batches)
            self._note_unreadable(samples)
            with nullcontext() if part == train.accumulation else accelerator.no_sync(self.prepared):
                loss, measured = self.prepared(samples)
                accelerator.backward(loss / train.accumulation)
            totals += measured
        accelerator.unscale_gradients(self.optimizer)
        # Apart, so that large gradients of one part do not slow the others.
        model = self.assembly.model
        groups = (group for head in model.heads.values() for group in head.parameter_groups())
        for parameters in (list(model.backbone.parameters()), *groups):
            torch.nn.utils.clip_grad_norm_(parameters, train.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return totals

    def _log_losses(self, totals: Sequence[Tensor], board: TensorBoardLogger | None) -> None:
        for sums, counts in self.accelerator.reduce(torch.stack(list(totals)), "sum").tolist():
            step = len(self.history.losses) + 1
            if not all(map(math.isfinite, sums)):
                advice = "Start a new run with a lower train.learning_rate, or with train.precision=float32."
                raise MumuError(f"The loss is not finite at step {step}. {advice}")
            measures = zip(self.objective.weights, sums, counts, strict=True)
            self.history.losses.append({name: total / count for name, total, count in measures if count})
            if board is not None:
                board.log("loss", self.history.losses[-1], step)
                rate = self.optimizer.param_groups[0]["peak"] * self.lr_multiplier(step - 1)
                board.log("optimizer", {"learning_rate": rate}, step)

    def _note_unreadable(self, samples: Sequence[Sample]) -> None:
        self._draws += len(samples)
        for problem in filter(None, (sample.problem for sample in samples)):
            if problem not in self._unreadable:
                logger.warning("%s Training goes on without it.", problem)
            self._unreadable.append(problem)
        share = len(self._unreadable) / self._draws
        if share > _MOST_UNREADABLE and self._draws >= (4 if share == 1 else _DRAWS_BEFORE_JUDGING):
            raise MumuError(
                f"{len(self._unreadable)} of {self._draws} training images could not be read. "
                f"Are they where the split says? {self._unreadable[0]}"
            )

    def _validate(self, step: int, board: TensorBoardLogger | None) -> None:
        with self.accelerator.autocast():
            validated, tuning, examples = self.validator.run(
                self.assembly.model.eval(), self.assembly.settings, step, self.progress
            )
        self.history.validations.append(validated)
        if board is not None:
            if is_best := self.history.best is validated:
                save_best(self.run, self.assembly, tuning)
            self._report(validated, tuning.box_source, is_best)
            board.log("validation", validated.scores, step)
            board.draw("predictions", examples, step)
            title = self.run.model_name + (", on generated data" if self.run.info.generated else "")
            save_history(self.run.folder, self.history, title)

    def _report(self, validated: Validated, source: BoxSource, is_best: bool) -> None:
        scores, choices = (
            ", ".join(f"{name} {value:.1f}" for name, value in each.items())
            for each in (validated.scores, validated.box_sources)
        )
        if not scores:
            logger.info("Step %d is not validated: no held-out image has labels to score.", validated.step)
            return
        kind = "generated images" if self.data.validation.split.info.generated else "images"
        logger.info("Step %d, on held-out %s: %s%s.", validated.step, kind, scores, " (best)" * is_best)
        if choices:
            logger.info("Detection by source of boxes: %s. Chosen: %s.", choices, source)
        if gaps := unscored(validated.scores):
            logger.info("Not scored, for lack of held-out labels or of a loss: %s.", ", ".join(gaps))

    def _save_checkpoint(self) -> None:
        scaler = self.accelerator.scaler
        state = {
            "weights": self.assembly.snapshot(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "history": msgspec.json.encode(self.history),
        }
        with atomic_file(self.run.folder / CHECKPOINT_FILE) as scratch:
            torch.save(state, scratch)

    def _resume(self) -> bool:
        path = self.run.folder / CHECKPOINT_FILE
        if not path.is_file():
            return False
        try:
            state = torch.load(path, "cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise MumuError(f"{path} is damaged. Remove it to train this run from its first step.") from error
        self.assembly.restore(state["weights"], path)
        self.optimizer.load_state_dict(state["optimizer"])
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])
        self.history = msgspec.json.decode(state["history"], type=History)
        if self.accelerator.is_main_process:
            logger.info("Resuming %s after step %d.", self.run.folder, len(self.history.losses))
        return True
