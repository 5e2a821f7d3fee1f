"""Starting a run from all that an earlier one has learned."""

import logging
import shutil
from collections.abc import Mapping

import torch
from safetensors.torch import load_file, save_file

from mumu_baseline.assembly import Assembly, load_trained, read_best
from mumu_baseline.config import Config, flattened
from mumu_baseline.runs import BASE_FOLDER, INHERITED_FILE, Run
from mumu_baseline.tasks.base import Task, head_task
from mumu_scoring.common.atomic import atomic_file, scratch_folder, swap_folder
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress

logger = logging.getLogger(__name__)

_BACKBONE = "backbone."
_NETWORK = f"{_BACKBONE}network."


def check_fits(config: Config, earlier: Run, steps: int) -> None:
    """Refuse a config in which something that `earlier` learned would have no place."""
    if not steps:
        raise MumuError(f"--init needs steps to train. To use {earlier.folder} as it is, pack that run.")
    ours, theirs = flattened(config), flattened(earlier.config)
    fixed = [key for key in ours | theirs if key.startswith("model.") and key != "model.image_size"]
    for name in set(config.heads) & set(earlier.info.heads):
        fixed += [f"heads.{name}.{key}" for key in head_task(name).FIXED_KEYS]
    if different := [key for key in fixed if ours.get(key) != theirs.get(key)]:
        raise MumuError(
            f"The weights of {earlier.folder} do not fit a config with another {', '.join(different[:6])}. "
            "Leave that as it was, or leave out --init."
        )
    for name in set(earlier.info.heads) - set(config.heads):
        logger.warning("The config has no head %s, so that of %s is left behind.", name, earlier.folder)


def _learns_alike(run: Run, earlier: Run) -> bool:
    """Whether the same weights of the backbone learn in both, in the same form."""
    ours, theirs = (
        (
            bool(each.info.plan.steps),
            train.freeze_image_encoder,
            train.lora.rank,
            train.lora.alpha,
            train.lora.targets,
        )
        for each in (run, earlier)
        for train in [each.config.train]
    )
    return ours == theirs


def copy_base(run: Run, earlier: Run) -> None:
    """Give a new run the base model of `earlier`, with whatever it learned that cannot go on learning."""
    if (earlier.folder / BASE_FOLDER).is_dir():
        with scratch_folder(run.folder / BASE_FOLDER) as scratch:
            shutil.copytree(earlier.folder / BASE_FOLDER, scratch, dirs_exist_ok=True)
            swap_folder(scratch, run.folder / BASE_FOLDER)
    weights = load_file(path) if (path := earlier.folder / INHERITED_FILE).is_file() else {}
    if not _learns_alike(run, earlier):
        learned = (name.removeprefix(_NETWORK) for name in read_best(earlier)[0] if name.startswith(_NETWORK))
        merged = load_trained(earlier).model.backbone.network.state_dict()
        names = {name.split(".lora_")[0] + ".weight" if ".lora_" in name else name for name in learned}
        weights |= {name: merged[name].contiguous().clone() for name in names}
    if weights:
        with atomic_file(run.folder / INHERITED_FILE) as scratch:
            save_file(weights, scratch)


@torch.no_grad()
def inherit(
    run: Run, earlier: Run, assembly: Assembly, tasks: Mapping[str, Task], progress: Progress
) -> set[str]:
    """Load the weights of `earlier` before the first step. Returns the names of the heads that it had."""
    weights, _ = read_best(earlier)
    if _learns_alike(run, earlier):
        backbone = {name: value for name, value in weights.items() if name.startswith(_BACKBONE)}
        own = {name: value for name, value in assembly.snapshot().items() if not name.startswith(_BACKBONE)}
        assembly.restore(own | backbone, earlier.best_file)
    heads = {"tag", *earlier.info.heads} & set(assembly.model.heads)
    for head in heads:
        prefix = f"{head}_head."
        own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        tasks[head].inherit(assembly.model.heads[head], own, earlier, progress)
    return heads
