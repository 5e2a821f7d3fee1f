"""The steps of a run, with its validations and the state that it resumes from."""

import logging
import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import msgspec
import torch
from accelerate.utils import broadcast
from torch import Tensor

from mumu_baseline.building import load_from_folder, load_trained_state, make_trainable, trained_state
from mumu_baseline.data.batches import Batch, TrainingDataset, load_batches
from mumu_baseline.data.feature_cache import FeatureCache
from mumu_baseline.data.sampler import BatchSampler
from mumu_baseline.runs import (
    INITIAL_FOLDER,
    MODEL_FOLDER,
    RESUME_FILE,
    WORK_FOLDER,
    Run,
    digest_of,
    read_provenance,
)
from mumu_baseline.runtime.models import UnifiedModel, cpu
from mumu_baseline.runtime.settings import Settings
from mumu_baseline.training.criterion import Criterion, ModelWithLoss, StepInput
from mumu_baseline.training.distillation import CropTeacher
from mumu_baseline.training.history import History, ProgressMeter, TensorBoardLogger, save_history
from mumu_baseline.training.optimizer import (
    WeightAverage,
    cast_frozen_layers,
    lr_schedule,
    make_accelerator,
    make_optimizer,
    training_precision,
)
from mumu_baseline.training.splits import TrainingData
from mumu_baseline.training.tag_prior import fit_tag_prior, tag_teacher, teaching_photos
from mumu_baseline.training.validation import Validator, log_validation
from mumu_scoring.common.atomic import atomic_file, scratch_folder, swap_folder
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress

logger = logging.getLogger(__name__)

_MAX_UNREADABLE, _MIN_DRAWS_TO_JUDGE = 0.2, 50
# Reading the losses waits for the device, which costs nothing on a CPU.
_STEPS_BETWEEN_LOGS = {"cpu": 1, "cuda": 20}


def _needs_crops(model: UnifiedModel, data: TrainingData) -> bool:
    taught = len(data.reader.categories) - len(data.reader.own_names)
    if is_taught := 2 * taught > len(model.box_head.settings.classes):
        logger.info("Most classes have a model's boxes, so heads.box.teacher classifies no crops.")
    return not is_taught


class Trainer:
    def __init__(self, run: Run, data: TrainingData, progress: Progress) -> None:
        self.run, self.data, self.progress = run, data, progress
        self.config = train = run.config.train
        precision, box = training_precision(train), run.config.heads.box
        self.accelerator = make_accelerator(precision)
        self.model = model = load_from_folder(run.folder / INITIAL_FOLDER)
        cache = FeatureCache.of(model, precision) if train.uses_feature_cache else None
        torch.manual_seed(train.seed)
        make_trainable(model, train)
        if train.checkpoint_activations:
            model.enable_activation_checkpointing()
        if precision != "float32":
            cast_frozen_layers(model.network, getattr(torch, precision))
        elif self.accelerator.device.type == "cpu":
            cpu.use_onednn_if_faster(model.network)
        model.to(self.accelerator.device)

        teacher = None
        if box and box.distills and model.box_head and not model.is_detector and _needs_crops(model, data):
            teacher = CropTeacher(
                box, model.settings, run.folder / WORK_FOLDER / "teacher" if cache else None
            )
        # The teacher waits until the head proposes objects.
        self._first_distilled_step = box.teacher_start * run.info.plan.steps if box else 0
        self.dataset = TrainingDataset(data.reader, model, cache, distills=teacher is not None)
        self.criterion = Criterion(model, run.config, data.reader.positive_weights, teacher)
        self.prepared, self.optimizer = self.accelerator.prepare(
            ModelWithLoss(model, self.criterion, cache), make_optimizer(model, train)
        )
        self.average = WeightAverage(model, train.ema_decay) if train.ema_decay else None
        self.lr_schedule = lr_schedule(run.info.plan.steps, train.warmup)
        self.validator = Validator(data, run.rules, cache, tag_teacher(run.config, model.settings.tag_names))
        self.history = History()
        self._unreadable: list[str] = []
        self._draws = 0

    def fit(self) -> History:
        self._resume()
        plan, done, accelerator = self.run.info.plan, len(self.history.losses), self.accelerator
        board = TensorBoardLogger(self.run.folder, done + 1) if accelerator.is_main_process else None
        sampler = BatchSampler(
            self.data.pools,
            self.config,
            range(done, plan.steps),
            accelerator.process_index,
            accelerator.num_processes,
        )
        batches, unlogged = load_batches(self.dataset, sampler), []
        meter = ProgressMeter(done, plan.steps, plan.images_per_step)
        log_every = _STEPS_BETWEEN_LOGS[accelerator.device.type]
        try:
            for step in range(done + 1, plan.steps + 1):
                unlogged.append(self.step(step, batches))
                self.progress("Training", step, plan.steps)
                validates = step == plan.steps or step % self.config.validate_every == 0
                saves = validates or step % self.config.checkpoint_every == 0
                if saves or step % log_every == 0:
                    self._log_losses(unlogged, board)
                    unlogged.clear()
                    if board and (line := meter.line(self.history.losses)):
                        logger.info("%s", line)
                if validates:
                    with self.average.applied() if self.average else nullcontext():
                        self._validate(step, board)
                if board and saves:
                    self._save_resume_state()
            self._validate_untrained()
        finally:
            if board:
                board.close()
        return self.history

    def step(self, step: int, batches: Iterator[Batch]) -> Tensor:
        """Returns each loss's sum and count, still on the device: nothing here waits for it."""
        train, accelerator, model = self.config, self.accelerator, self.model
        # Dropout follows from the step, so that no generator's state has to survive a kill.
        torch.manual_seed(int(digest_of(train.seed, step, accelerator.process_index)[:15], 16))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.lr_schedule(step - 1)
        self.prepared.train()
        totals = torch.zeros(2, len(self.criterion.weights), device=accelerator.device)
        for part in range(1, train.accumulation + 1):
            batch = next(batches)
            self._count_unreadable(batch)
            with nullcontext() if part == train.accumulation else accelerator.no_sync(self.prepared):
                loss, measured = self.prepared(StepInput(batch, step > self._first_distilled_step))
                accelerator.backward(loss / train.accumulation)
            totals += measured
        accelerator.unscale_gradients(self.optimizer)
        # Apart, so that large gradients of one part do not slow the others.
        box_groups = model.box_head.clipping_groups() if model.box_head else []
        for parameters in (model.network.parameters(), model.tag_head.parameters(), *box_groups):
            torch.nn.utils.clip_grad_norm_(list(parameters), train.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(step)
        return totals

    def _log_losses(self, totals: Sequence[Tensor], board: TensorBoardLogger | None) -> None:
        for sums, counts in self.accelerator.reduce(torch.stack(list(totals)), "sum").tolist():
            step = len(self.history.losses) + 1
            if not all(map(math.isfinite, sums)):
                advice = "Start a new run with a lower --lr, or with train.precision=float32."
                raise MumuError(f"The loss is not finite at step {step}. {advice}")
            losses = zip(self.criterion.weights, sums, counts, strict=True)
            self.history.losses.append({name: total / count for name, total, count in losses if count})
            if board:
                board.log("loss", self.history.losses[-1], step)
                rate = self.optimizer.param_groups[0]["peak_lr"] * self.lr_schedule(step - 1)
                board.log("optimizer", {"learning_rate": rate}, step)

    def _count_unreadable(self, batch: Batch) -> None:
        self._draws += len(batch.infos)
        for problem in filter(None, (info.problem for info in batch.infos)):
            if problem not in self._unreadable:
                logger.warning("%s Training skips it.", problem)
            self._unreadable.append(problem)
        share = len(self._unreadable) / self._draws
        if share > _MAX_UNREADABLE and self._draws >= (4 if share == 1 else _MIN_DRAWS_TO_JUDGE):
            raise MumuError(
                f"{len(self._unreadable)} of {self._draws} training images could not be read. "
                f"Are they where the split says? {self._unreadable[0]}"
            )

    def _validate(self, step: int, board: TensorBoardLogger | None) -> None:
        if (teacher := self.validator.teacher) and self.model.trains_image_encoder:
            with self.accelerator.autocast():  # The prior has to follow the features.
                photos = teaching_photos(self.data, self.run.info.plan)
                fit_tag_prior(self.model.eval(), teacher, photos, None, self.progress)
        if self.accelerator.num_processes > 1:
            # Each process has gathered batch statistics of its own.
            for name, buffer in self.model.named_buffers():
                if ".running_" in name or ".prior." in name:
                    broadcast(buffer)
        with self.accelerator.autocast():
            validation = self.validator.run(self.model.eval(), step, self.progress)
        self.history.validations.append(validation.validated)
        if board:
            if is_best := self.history.best is validation.validated:
                self._save_best(validation.settings)
            log_validation(validation, self.data.validation.split, is_best)
            board.log("validation", validation.validated.scores, step)
            board.draw("predictions", validation.examples, step)
            self._save_history()

    def _validate_untrained(self) -> None:
        """The model that the run started from competes with its steps, so that training makes none worse."""
        plan, model, initial = self.run.info.plan, self.model, self.run.folder / INITIAL_FOLDER
        is_pretrained = (model.pretrained_tasks or model.is_detector) and not plan.config.model.scratch
        if not (plan.init_digest or is_pretrained) or not self.history.validations[-1].scores:
            return
        model.cpu()
        untrained = load_from_folder(initial).to(self.accelerator.device)
        with self.accelerator.autocast():
            validation = self.validator.run(untrained, 0, self.progress)
        self.history.validations.insert(0, validation.validated)
        if self.accelerator.is_main_process:
            if is_best := self.history.best is validation.validated:
                untrained.settings = validation.settings
                self._save(untrained.cpu())
            log_validation(validation, self.data.validation.split, is_best)
            if is_best:
                logger.warning(
                    "No step beat the model before training, so the run keeps that. Try a lower --lr."
                )
            self._save_history()

    def _save_history(self) -> None:
        on_generated = ", on generated data" if self.data.index.split.info.generated else ""
        save_history(self.run.folder, self.history, self.model.settings.base_model + on_generated)

    def _save_best(self, settings: Settings) -> None:
        """LoRA is merged into a copy: the weights in training must not be touched, and some are rounded."""
        merged = load_from_folder(self.run.folder / INITIAL_FOLDER, settings)
        lora = make_trainable(merged, self.config)
        merged.load_state_dict(trained_state(self.model), strict=False)
        if lora is not None:
            lora.merge_and_unload()
        self._save(merged)

    def _save(self, model: UnifiedModel) -> None:
        with scratch_folder(self.run.folder / MODEL_FOLDER) as scratch:
            model.save(scratch)
            read_provenance(self.run.folder / INITIAL_FOLDER).save(scratch)
            swap_folder(scratch, self.run.folder / MODEL_FOLDER)

    def _save_resume_state(self) -> None:
        scaler = self.accelerator.scaler
        state = {
            "weights": trained_state(self.model),
            "optimizer": self.optimizer.state_dict(),
            "average": self.average.ema.state_dict() if self.average else None,
            "scaler": scaler.state_dict() if scaler else None,
            "history": msgspec.json.encode(self.history),
        }
        with atomic_file(self.run.folder / RESUME_FILE) as scratch:
            torch.save(state, scratch)

    def _resume(self) -> None:
        if not (path := self.run.folder / RESUME_FILE).is_file():
            return
        try:
            state = torch.load(path, "cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise MumuError(f"{path} is damaged. Remove it to train this run from its first step.") from error
        load_trained_state(self.model, state["weights"], path)
        self.optimizer.load_state_dict(state["optimizer"])
        if self.average:
            self.average.ema.load_state_dict(state["average"])
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])
        self.history = msgspec.json.decode(state["history"], type=History)
        if self.accelerator.is_main_process:
            logger.info("Resuming %s after step %d.", self.run.folder, len(self.history.losses))
