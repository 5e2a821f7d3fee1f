"""Training a run from start to finish."""

import logging
import shutil
from contextlib import ExitStack
from pathlib import Path

import msgspec
import torch
from filelock import FileLock, Timeout

from mumu_baseline.assembly import assemble, save_best
from mumu_baseline.config import Config
from mumu_baseline.processes import join_processes, on_main
from mumu_baseline.runs import BASE_FOLDER, BEST_FILE, BOARD_FOLDER, CHECKPOINT_FILE, RUN_FILE, Run
from mumu_baseline.training.starting import Data, make_plan, open_data, open_run
from mumu_baseline.training.trainer import Trainer
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import Rules, load_rules

logger = logging.getLogger(__name__)

_LOCK_FILE = ".lock"


def train(
    config: Config,
    data: Path | str | None,
    out: Path | str,
    *,
    validation: Path | str | None = None,
    rules: Rules | None = None,
    progress: Progress = no_progress,
) -> Run:
    """Train on the split `data` into the folder `out`, or resume the same run there.

    Without a `validation` split, images of `data` are held out. A config with 0 steps needs no data.
    """
    processes, rules, out = join_processes(), rules or load_rules(), Path(out)
    progress = progress if processes.is_main_process else no_progress
    if data is None and config.train.steps != 0:
        raise MumuError("Training needs a split. Name one with --data.")
    opened = None
    if data is not None:
        with processes.local_main_process_first():
            opened = open_data(config, Path(data), Path(validation) if validation else None, rules, progress)
    plan = make_plan(config, opened, rules, processes.num_processes)
    run = on_main(lambda: open_run(out, plan, opened))
    if run.info.finished:
        logger.info("%s already holds this run, finished.", out)
        return run
    with ExitStack() as stack:
        on_main(lambda: _claim(run, stack))
        try:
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
            if processes.is_main_process:
                _remove_if_unstarted(out)
            raise


def _remove_if_unstarted(folder: Path) -> None:
    """A run that failed before it kept any weights would only block the corrected command."""
    if not any((folder / name).exists() for name in (CHECKPOINT_FILE, BEST_FILE)):
        for name in (BASE_FOLDER, BOARD_FOLDER):
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in (RUN_FILE, _LOCK_FILE):
            (folder / name).unlink(missing_ok=True)


def _claim(run: Run, stack: ExitStack) -> None:
    folder = run.folder
    try:
        stack.enter_context(FileLock(folder / _LOCK_FILE, timeout=0))
    except Timeout:
        raise MumuError(
            f"Another process is training {folder}. Wait for it, or name another --out."
        ) from None
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    run.save()  # A resumed run may have a new batch size.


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
        best = Trainer(run, assembly, data, progress).fit().best
    else:
        on_main(lambda: save_best(run, assembly, {}))
    finished = Run(run.folder, msgspec.structs.replace(run.info, finished=True, best=best))
    on_main(lambda: _finish(finished))
    return finished


def _finish(run: Run) -> None:
    run.save()
    (run.folder / CHECKPOINT_FILE).unlink(missing_ok=True)
