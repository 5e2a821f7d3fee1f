"""Training a run from start to finish, or finding that its folder holds this very run already."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import torch

from mumu_baseline import migrate
from mumu_baseline.building import find_base_model
from mumu_baseline.checkpoint import Checkpoint, load_run, open_checkpoint
from mumu_baseline.config import Config, as_json, flattened, warn_about_ignored_keys
from mumu_baseline.devices import describe_device, distributed_state, free_memory, on_main, unusable_gpu
from mumu_baseline.labelling.labelling import label_for_training
from mumu_baseline.loading import report_untrained_tasks
from mumu_baseline.profiling import log_costs
from mumu_baseline.runs import (
    INITIAL_FOLDER,
    MODEL_FOLDER,
    RESUME_FILE,
    RUN_FILE,
    TENSORBOARD_FOLDER,
    UNRECORDED,
    WORK_FOLDER,
    Plan,
    Run,
    RunInfo,
)
from mumu_baseline.training.initial import initial_model, provenance
from mumu_baseline.training.optimizer import training_precision
from mumu_baseline.training.splits import TrainingData, open_data
from mumu_baseline.training.trainer import Trainer
from mumu_scoring.common.atomic import remove, scratch_folder, swap_folder
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import Inputs, SharedFolderKind, claim_output, json_has
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import Rules, load_rules

logger = logging.getLogger(__name__)

RUN = SharedFolderKind("run", lambda folder: json_has(folder / RUN_FILE, "format_version", "plan"))
# These change how a run uses the machine, and not what it learns. The plan's own `steps` says how long it is.
_FREE_TRAIN_KEYS = "steps epochs batch_size accumulation workers checkpoint_activations checkpoint_every"
_FREE_KEYS = {"name", "predict.consistent_tags", *(f"train.{key}" for key in _FREE_TRAIN_KEYS.split())}


def train(
    config: Config,
    data: Path | str | Sequence[Path | str] | None,
    out: Path | str,
    *,
    validation: Path | str | None = None,
    init: Path | str | None = None,
    teacher: Path | str | None = None,
    rules: Rules | None = None,
    progress: Progress = no_progress,
) -> Run:
    """Train on the split `data`, or on several, into the folder `out`, or resume the same run there.

    Without a `validation` split, images of `data` are held out. A config with 0 steps needs no data.
    `init` is a run or a package to start from, by default under its rules. The run or package `teacher`
    first adds the labels that the splits lack, as in `label`.
    """
    state, out = distributed_state(), Path(out)
    splits = list(map(Path, [data] if isinstance(data, Path | str) else data or ()))
    if init and Path(init).resolve().is_relative_to(out.resolve()):
        raise MumuError(f"--init leaves {init} as it is. Name another --out for the new run.")
    if not splits and config.train.steps != 0:
        raise MumuError("Training needs a split. Name one with --data.")
    if teacher and config.train.steps == 0:
        raise MumuError("--teacher needs steps to train.")
    stored = load_run(out) if init and (out / RUN_FILE).is_file() else None
    # A run that has started resumes without the one that it started from.
    init_is_gone = (
        stored and init and stored.info.init == str(Path(init).resolve()) and not Path(init).exists()
    )
    earlier = open_checkpoint(init) if init and not init_is_gone else None
    labeller = open_checkpoint(teacher) if teacher else None
    rules = rules or (earlier.rules if earlier else stored.rules if stored else load_rules())
    if state.is_main_process:
        _introduce(config)
    progress = progress if state.is_main_process else no_progress
    with ExitStack() as stack:
        is_new = on_main(lambda: _claim(out, [*splits, validation, teacher, config.model.name], stack))
        held_out = Path(validation) if validation else None
        labelled = label_for_training(splits, labeller, config.train, rules, progress) if labeller else splits
        opened = open_data(config.train, labelled, held_out, rules, progress) if splits else None
        plan = _make_plan(config, rules, opened, earlier, labeller)
        if stored and init_is_gone:
            plan = msgspec.structs.replace(plan, init_digest=stored.info.plan.init_digest)
        try:
            run = on_main(
                lambda: (
                    _open_run(out, plan)
                    or _create_run(out, plan, splits, opened, earlier, labeller, progress)
                )
            )
            if run.info.finished:
                logger.info("%s already holds this run, finished.", out)
                return run
            return _fit(run, opened, progress)
        except torch.OutOfMemoryError as error:
            raise MumuError(
                "The GPU ran out of memory. Halve train.batch_size and double train.accumulation, or set "
                f"train.checkpoint_activations=true. Then: mumu train --resume --out {out} --set ..."
            ) from error
        except KeyboardInterrupt:
            logger.info("Stopped. Resume from the last checkpoint with: mumu train --resume --out %s", out)
            raise
        except MumuError:
            # A run that failed before it kept any weights would only block the corrected command.
            if is_new and state.is_main_process and not _has_weights(out):
                for name in (TENSORBOARD_FOLDER, WORK_FOLDER, RUN_FILE):
                    remove(out / name)
            raise


def _introduce(config: Config) -> None:
    state = distributed_state()
    processes = f", in {state.num_processes} processes" if state.num_processes > 1 else ""
    logger.info(
        "Running on %s in %s%s.", describe_device(state.device), training_precision(config.train), processes
    )
    if problem := unusable_gpu():
        logger.warning("%s", problem)
    warn_about_ignored_keys(config)


def _claim(folder: Path, inputs: Inputs, stack: ExitStack) -> bool:
    """Lock the folder until `stack` closes, and say whether it held no run before."""
    for new in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        stack.callback(_remove_if_empty, new)
    stack.enter_context(claim_output(folder, RUN, inputs))
    return not (folder / RUN_FILE).exists()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in (RESUME_FILE, MODEL_FOLDER, migrate.WEIGHTS_FILE))


def _make_plan(
    config: Config,
    rules: Rules,
    data: TrainingData | None,
    init: Checkpoint | None,
    teacher: Checkpoint | None,
) -> Plan:
    train, steps = config.train, config.train.steps
    images_per_step = train.batch_size * train.accumulation * distributed_state().num_processes
    if steps is None:
        steps = math.ceil(train.epochs * len(data.index) / images_per_step) if data else 0
    return Plan(
        config=config,
        rules=as_json(rules),
        steps=steps,
        images_per_step=images_per_step,
        data_digest=data.labels_digest if data else None,
        validation_digest=data.validation.digest if data else None,
        images_digest=data.images_digest if data else None,
        init_digest=init.fingerprint if init else None,
        teacher_digest=teacher.fingerprint if teacher else None,
    )


def _open_run(folder: Path, plan: Plan) -> Run | None:
    """The run that `folder` holds, if it has any weights. Another run there is an error."""
    if not (folder / RUN_FILE).is_file():
        return None
    run = load_run(folder)
    old, new = flattened(run.info.plan), flattened(plan)
    keys = (key for key in old | new if old.get(key) not in (new.get(key), UNRECORDED))
    names = (key.removeprefix("config.").removesuffix("_digest") for key in keys)
    if different := [name for name in names if name not in _FREE_KEYS]:
        if {"data", "validation"} & set(different):  # The digest of the images covers the labels too.
            different = [name for name in different if name != "images"]
        advice = (
            "." if run.info.finished else f", or finish that run with: mumu train --resume --out {folder}"
        )
        if "steps" in different:
            advice += (
                "\nA run's length is fixed, since its learning rate follows it. To train further: "
                f"mumu train --init {folder} --epochs N --out NEW"
            )
        raise MumuError(
            f"{folder} holds another run, which differs in: {', '.join(different[:6])}. "
            f"Name another --out{advice}"
        )
    if not _has_weights(folder):
        return None
    if run.info.finished:
        return run
    if run.info.format_version == 1:
        run = migrate.upgrade_unfinished_run(run)
    return run.updated(plan=plan)


def _create_run(
    folder: Path,
    plan: Plan,
    splits: Sequence[Path],
    data: TrainingData | None,
    init: Checkpoint | None,
    teacher: Checkpoint | None,
    progress: Progress,
) -> Run:
    if plan.init_digest and init is None:
        raise MumuError(f"{folder} has no weights yet, and the run that it starts from is gone.")
    base = None if init else find_base_model(plan.config)
    earlier = init.run.info if init and init.run else None
    info = RunInfo(
        plan=plan,
        base_model=base.name if base else earlier.base_model if earlier else None,
        base_revision=base.revision if base else earlier.base_revision if earlier else None,
        splits=tuple(str(split.resolve()) for split in splits),
        validation=str(data.validation.split.folder.resolve())
        if data and data.has_validation_split
        else None,
        init=str(init.path.resolve()) if init else None,
        teacher=str(teacher.path.resolve()) if teacher else None,
    )
    run = Run(folder, info).updated()  # First, since it marks the folder as a run's.
    if data and plan.steps:
        data.report_gaps()
    model = initial_model(plan, run.rules, data, base, init, progress)
    target = folder / (INITIAL_FOLDER if plan.steps else MODEL_FOLDER)
    with scratch_folder(target) as scratch:
        model.save(scratch)
        provenance(plan, model, data, init).save(scratch)
        swap_folder(scratch, target)
    log_costs(model.eval(), run.rules)
    return run


def _fit(run: Run, data: TrainingData | None, progress: Progress) -> Run:
    plan, best = run.info.plan, None
    if data is not None and plan.steps:
        free_memory()
        trainer = Trainer(run, data, progress)
        sizes = [
            (parameter.numel() / 1e6, parameter.requires_grad) for parameter in trainer.model.parameters()
        ]
        logger.info(
            "Training %s for %d steps of %d images. %.1f M of %.1f M parameters learn. Held out: %d images.",
            *(trainer.model.settings.base_model, plan.steps, plan.images_per_step),
            *(
                sum(size for size, learns in sizes if learns),
                sum(size for size, _ in sizes),
                len(data.validation_rows),
            ),
        )
        best = trainer.fit().best

    def finish() -> Run:
        finished = run.updated(finished=True, best=best)
        for name in (RESUME_FILE, WORK_FOLDER):
            remove(run.folder / name)
        report_untrained_tasks(open_checkpoint(run.folder).settings, run.folder)
        return finished

    return on_main(finish)
