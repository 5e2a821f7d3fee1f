"""Training a run from start to finish."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from mumu_baseline.assembly import Assembly, Tuning, assemble, save_best
from mumu_baseline.config import Config, TrainConfig
from mumu_baseline.devices import describe_device, unusable_gpu
from mumu_baseline.overrides import warn_of_overridden_keys
from mumu_baseline.processes import join_processes, on_main
from mumu_baseline.runs import (
    BASE_FOLDER,
    BEST_FILE,
    BOARD_FOLDER,
    CHECKPOINT_FILE,
    INHERITED_FILE,
    RUN_FILE,
    WORK_FOLDER,
    Run,
    load_run,
)
from mumu_baseline.training.optimizing import training_precision
from mumu_baseline.training.starting import Data, make_plan, open_data, open_run
from mumu_baseline.training.trainer import Trainer
from mumu_scoring.common.atomic import remove
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import Inputs, SharedFolderKind, claim_output, json_has
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import Rules, load_rules

logger = logging.getLogger(__name__)

RUN = SharedFolderKind("run", lambda folder: json_has(folder / RUN_FILE, "format_version", "plan"))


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
    With `init`, it starts from all that this other run has learned, by default under its rules.
    The run `teacher` labels the training images that lack boxes or captions.
    """
    processes, out, init = join_processes(), Path(out), Path(init) if init else None
    splits = [Path(each) for each in ([data] if isinstance(data, Path | str) else data or ())]
    if init is not None and init.resolve() == out.resolve():
        raise MumuError(f"--init leaves {init} as it is. Name another --out for the new run.")
    rules = rules or (load_run(init).rules if init else load_rules())
    if processes.is_main_process:
        _introduce(config, processes)
        if not teacher and config.train.pseudo_box_score != TrainConfig().pseudo_box_score:
            logger.warning("train.pseudo_box_score will have no effect without --teacher.")
    progress = progress if processes.is_main_process else no_progress
    if not splits and config.train.steps != 0:
        raise MumuError("Training needs a split. Name one with --data.")
    taught_by = load_run(teacher) if teacher else None
    if taught_by and config.train.steps == 0:
        raise MumuError("--teacher needs steps to train.")
    with ExitStack() as stack:
        is_new = on_main(lambda: _claim(out, [*splits, validation, teacher, config.model.name], stack))
        held_out = Path(validation) if validation else None
        opened = open_data(config, splits, held_out, rules, progress, taught_by) if splits else None
        plan = make_plan(config, opened, rules, processes.num_processes)
        try:
            run = on_main(lambda: open_run(out, plan, opened, init))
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
            logger.info("Stopped. Go on from the last checkpoint with: mumu train --resume --out %s", out)
            raise
        except MumuError:
            if is_new and processes.is_main_process:
                _remove_if_unstarted(out)
            raise


def _introduce(config: Config, processes: Any) -> None:
    others = f", in {processes.num_processes} processes" * (processes.num_processes > 1)
    precision = training_precision(config.train)
    logger.info("Running on %s in %s%s.", describe_device(processes.device), precision, others)
    if problem := unusable_gpu():
        logger.warning("%s", problem)
    warn_of_overridden_keys(config)


def _claim(folder: Path, inputs: Inputs, stack: ExitStack) -> bool:
    """Lock the folder until `stack` closes, and say whether it held no run before."""
    for new in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
        stack.callback(_remove_if_empty, new)
    stack.enter_context(claim_output(folder, RUN, inputs))
    return not (folder / RUN_FILE).exists()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_if_unstarted(folder: Path) -> None:
    """A run that failed before it kept any weights would only block the corrected command."""
    if not any((folder / name).exists() for name in (CHECKPOINT_FILE, BEST_FILE)):
        for name in (BASE_FOLDER, BOARD_FOLDER, WORK_FOLDER, INHERITED_FILE, RUN_FILE):
            remove(folder / name)


def _fit(run: Run, data: Data | None, progress: Progress) -> Run:
    plan, best = run.info.plan, None
    assembly = assemble(run)
    if data is not None and plan.steps:
        learning = sum(value.numel() for value in assembly.learned().values()) / 1e6
        total = sum(value.numel() for value in assembly.model.parameters()) / 1e6
        logger.info(
            "Training %s for %d steps of %d images. %.1f M of %.1f M parameters learn. Held out: %d images.",
            *(run.model_name, plan.steps, plan.images_per_step, learning, total, len(data.validation_rows)),
        )
        _warn_if_nothing_is_adapted(run, assembly)
        best = Trainer(run, assembly, data, progress).fit().best
    else:
        on_main(lambda: save_best(run, assembly, Tuning()))
    finished = Run(run.folder, msgspec.structs.replace(run.info, finished=True, best=best))
    on_main(lambda: _finish(finished))
    return finished


def _warn_if_nothing_is_adapted(run: Run, assembly: Assembly) -> None:
    train, network = run.config.train, assembly.model.backbone.network
    keys = [
        f"train.{key}"
        for key in ("learning_rate", "lora")
        if getattr(train, key) != getattr(TrainConfig(), key)
    ]
    if keys and not assembly.family.pretrained_parts(
        network, with_image_encoder=not train.freeze_image_encoder
    ):
        logger.warning(
            "%s will have no effect, because train.freeze_image_encoder fixes all pretrained weights. "
            "The rest learns at train.head_learning_rate.",
            ", ".join(keys),
        )


def _finish(run: Run) -> None:
    run.save()
    for name in (CHECKPOINT_FILE, WORK_FOLDER):
        remove(run.folder / name)
