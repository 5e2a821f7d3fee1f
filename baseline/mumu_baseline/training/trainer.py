"""The steps of a run, with its checkpoints and validations."""

import logging
import math
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import msgspec
import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

from mumu_baseline.assembly import Assembly, checkpoint_activations, halve_frozen_layers, save_best
from mumu_baseline.config import TrainConfig
from mumu_baseline.features import FeatureCache
from mumu_baseline.processes import PATIENCE
from mumu_baseline.runs import CHECKPOINT_FILE, Run, digest_of
from mumu_baseline.runtime import onednn
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.training.history import Board, History, save_history
from mumu_baseline.training.mixing import Schedule
from mumu_baseline.training.objective import LOSS_NAMES, Objective, positive_weights
from mumu_baseline.training.samples import (
    GOOD_QUALITY,
    Sample,
    Samples,
    assumes_good_quality,
    degradable_tags,
)
from mumu_baseline.training.starting import Data
from mumu_baseline.training.validation import Validator
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.split import Record

logger = logging.getLogger(__name__)

_FINAL_RATE_SHARE = 0.02
_MOST_UNREADABLE = 0.2
_DRAWS_BEFORE_JUDGING = 50


def training_precision(train: TrainConfig) -> str:
    if train.precision == "float16" and not torch.cuda.is_available():
        raise MumuError("train.precision float16 needs a GPU. On a CPU, take bfloat16 or float32.")
    if train.precision != "auto":
        return train.precision
    if not torch.cuda.is_available():
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def rate_share(step: int, steps: int, warmup: float) -> float:
    """Linear warm-up, then cosine decay. `step` counts from 0."""
    rising = round(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    cosine = (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2
    return _FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * cosine


def _accelerator(precision: str) -> Any:
    # accelerate keeps one precision for the life of a process, and one process may train several runs.
    AcceleratorState._reset_state()
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision={"float32": "no", "bfloat16": "bf16", "float16": "fp16"}[precision],
        kwargs_handlers=[
            # A batch of images that only have tags does not reach the language model.
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
            InitProcessGroupKwargs(timeout=PATIENCE, backend="nccl" if torch.cuda.is_available() else "gloo"),
        ],
    )


def _trained_labels(record: Record, train: TrainConfig) -> Record:
    """Validation leaves out a task whose loss has no weight."""
    weights = train.loss_weights
    if not (weights.detect or weights.ground):
        record = msgspec.structs.replace(record, objects=None, covers=None, absent=None, partial=None)
    return record if weights.caption else msgspec.structs.replace(record, captions=None)


class Trainer:
    def __init__(self, run: Run, assembly: Assembly, data: Data, progress: Progress) -> None:
        self.run, self.assembly, self.data, self.progress = run, assembly, data, progress
        self.config = train = run.config.train
        precision = training_precision(train)
        self.accelerator = _accelerator(precision)
        network, rules = assembly.model.backbone.network, run.rules
        if train.checkpoint_activations:
            checkpoint_activations(network)
        if precision != "float32":
            halve_frozen_layers(network, getattr(torch, precision))
        elif self.accelerator.device.type == "cpu":
            onednn.use_if_quicker(network)
        self.cache = FeatureCache.of(run, assembly.settings.architecture, precision)
        records = [
            _trained_labels(data.validation.record(row), train) for row in data.validation_rows.tolist()
        ]
        self.validator = Validator(data.validation.split, records, rules, self._learned_tags(), self.cache)
        weights = positive_weights(data.index.tag_counts, train.rare_tag_power)
        sizes = [len(labels) for labels in assembly.settings.tags.values()]
        objective = Objective(assembly.model.to(self.accelerator.device), train, weights, sizes)
        self.objective, self.optimizer = self.accelerator.prepare(objective, self._make_optimizer())
        self.history = History()
        self._unreadable: list[str] = []
        self._draws = 0

    def _learned_tags(self) -> list[str]:
        rules, train = self.run.rules, self.config
        taught = degradable_tags(rules, train) if train.tasks.tags else []
        taught += [GOOD_QUALITY] * assumes_good_quality(self.data.index, rules, train)
        counts = zip(rules.tag_labels, self.data.index.tag_counts[0], strict=True)
        return [
            f"{namespace}:{label}"
            for (namespace, label), present in counts
            if train.loss_weights.tags and (present or (namespace == "quality" and label in taught))
        ]

    def _make_optimizer(self) -> Any:
        train, groups = self.config, []
        for part, rate in (("backbone", train.learning_rate), ("tag_head", train.head_learning_rate)):
            own = [value for name, value in self.assembly.learned().items() if name.startswith(part)]
            # Biases and norms do not decay.
            for is_matrix, decay in ((True, train.weight_decay), (False, 0.0)):
                if chosen := [value for value in own if (value.ndim > 1) == is_matrix]:
                    groups.append({"params": chosen, "lr": rate, "peak": rate, "weight_decay": decay})
        return torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)

    def fit(self) -> History:
        self._resume()
        steps, done = self.run.info.plan.steps, len(self.history.losses)
        board = Board(self.run.folder, done + 1) if self.accelerator.is_main_process else None
        batches = self._batches(range(done, steps))
        try:
            for step in range(done + 1, steps + 1):
                self.history.losses.append(self._step(step, batches))
                self.progress("Training", step, steps)
                validates = step == steps or step % self.config.validate_every == 0
                if validates:
                    self._validate(step)
                if board is not None:
                    board.log("loss", self.history.losses[-1], step)
                    board.log("optimizer", {"learning_rate": self.optimizer.param_groups[0]["lr"]}, step)
                    board.log("validation", self.history.validations[-1].scores if validates else {}, step)
                    if validates or step % self.config.checkpoint_every == 0:
                        self._save_checkpoint()
        finally:
            if board is not None:
                board.close()
        return self.history

    def _batches(self, steps: range) -> Iterator[list[Sample]]:
        backbone, train, accelerator = self.assembly.model.backbone, self.config, self.accelerator
        language = backbone.tokens, backbone.prompts, backbone.longest_answer
        samples = Samples(
            self.data.index, self.run.rules, train, self.assembly.settings, language, self.cache
        )
        schedule = Schedule(
            self.data.pools, train, steps, accelerator.process_index, accelerator.num_processes
        )
        # Without a GPU, workers would only take cores from the model.
        spare_cores = (
            min(8, (os.cpu_count() or 1) // torch.cuda.device_count()) if torch.cuda.is_available() else 0
        )
        workers = spare_cores if train.workers is None else train.workers
        return iter(DataLoader(samples, batch_sampler=schedule, num_workers=workers, collate_fn=list))

    def _step(self, step: int, batches: Iterator[list[Sample]]) -> dict[str, float]:
        train, accelerator = self.config, self.accelerator
        # Dropout follows from the step, so that no generator's state has to survive a kill.
        torch.manual_seed(int(digest_of(train.seed, step, accelerator.process_index)[:15], 16))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate_share(step - 1, self.run.info.plan.steps, train.warmup)
        self.objective.train()
        totals = torch.zeros(len(LOSS_NAMES), 2, device=accelerator.device)
        for part in range(1, train.accumulation + 1):
            samples = next(batches)
            self._note_unreadable(samples)
            with nullcontext() if part == train.accumulation else accelerator.no_sync(self.objective):
                loss, measured = self.objective(samples)
                accelerator.backward(loss / train.accumulation)
            totals += measured
        sums, counts = accelerator.reduce(totals, "sum").T.tolist()
        if not np.isfinite(sums).all():
            advice = "Start a new run with a lower train.learning_rate, or with train.precision=float32."
            raise MumuError(f"The loss is not finite at step {step}. {advice}")
        accelerator.unscale_gradients(self.optimizer)
        # Apart, so that large gradients of the language model do not slow the head.
        for module in (self.assembly.model.backbone, self.assembly.model.tag_head):
            torch.nn.utils.clip_grad_norm_(module.parameters(), train.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {
            name: total / count for name, total, count in zip(LOSS_NAMES, sums, counts, strict=True) if count
        }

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

    def _validate(self, step: int) -> None:
        pipeline = Pipeline(self.assembly.model.eval(), self.assembly.settings)
        with self.accelerator.autocast():
            validated, thresholds = self.validator.run(pipeline, step, self.progress)
        self.history.validations.append(validated)
        is_best = self.history.best is validated
        if self.accelerator.is_main_process:
            if is_best:
                save_best(self.run, self.assembly, thresholds)
            if validated.scores:
                scores = ", ".join(f"{name} {value:.1f}" for name, value in validated.scores.items())
                kind = "generated images" if self.data.validation.split.info.generated else "images"
                logger.info(
                    "Step %d, on held-out %s: %s%s.", step, kind, scores, " (best)" if is_best else ""
                )
            title = self.run.model_name + (", on generated data" if self.run.info.generated else "")
            save_history(self.run.folder, self.history, title)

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

    def _resume(self) -> None:
        path = self.run.folder / CHECKPOINT_FILE
        if not path.is_file():
            return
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
