"""Each check returns what it found, or raises MumuError with the remedy. None of them uses the network."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from mumu_baseline.config import SPELLING, Config
from mumu_ingestion.sandbox import bubblewrap_problem
from mumu_scoring.captions import clip_models, ptb, spice
from mumu_scoring.captions.java import find_java
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.errors import MumuError, explain_fault, require
from mumu_scoring.common.hub import has_weights
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.rules import ClipRules, Rules

_GB = 2**30
# The models, CoreNLP, a run and its submission take about this much.
_DISK_NEEDED = 5 * _GB
_FLORENCE2_SIZE = 768


class Finding(NamedTuple):
    subject: str
    needed_for: str
    works: bool
    text: str


def examine(rules: Rules, config: Callable[[], Config]) -> Iterator[Finding]:
    """Loading the `config` needs the baseline's packages, which an organizer may not have."""
    checks: list[tuple[str, str, Callable[[], str]]] = [
        ("Java", "CIDEr and SPICE", _java),
        ("CoreNLP", "SPICE", _corenlp),
        ("CLIP", "CLIPScore", lambda: _clip(rules.captioning.clip)),
        ("Base model", "training", lambda: _base_model(config())),
        ("bubblewrap", "reruns", _bubblewrap),
        ("Shared memory", "training on a GPU", lambda: _shared_memory(config())),
        ("Disk", "outputs and downloads", _disk),
        ("GPU", "training at full size", usable_gpu),
    ]
    for subject, needed_for, check in checks:
        try:
            works, text = True, check()
        except Exception as error:  # One broken library must not hide the other findings.
            works, text = False, explain_fault(error)
        yield Finding(subject, needed_for, works, text)


def _java() -> str:
    ptb.tokenize(["A trial."], Watch())
    return find_java()


def _corenlp() -> str:
    spice.driver_command(Watch())
    return spice.ENGINE


def _clip(rules: ClipRules) -> str:
    name = f"{rules.model} ({rules.pretrained})" if rules.pretrained else rules.model
    if not clip_models.is_downloaded(rules):
        raise MumuError(
            f"{name} is not on this machine. Run `mumu setup`, with the same --rules if you have any."
        )
    return name


def _base_model(config: Config) -> str:
    revisions = {config.model.name: config.model.revision} if config.model.name else {}
    if box := config.heads.box:
        names = [box.text_encoder, box.teacher if box.distills else SPELLING]
        revisions |= {name: None for name in names if name != SPELLING}
    if missing := [name for name, revision in revisions.items() if not has_weights(name, revision=revision)]:
        raise MumuError(
            f"Not on this machine: {', '.join(missing)}. `mumu train` downloads a model that is on the hub. "
            "Without a network, download it elsewhere and name its folder."
        )
    return ", ".join(revisions) or f"{config.name} needs no download"


def _bubblewrap() -> str:
    if problem := bubblewrap_problem():
        raise MumuError(f"A team's code cannot be isolated: {problem}.")
    return shutil.which("bwrap") or ""


def _shared_memory(config: Config) -> str:
    batches, train = require("mumu_baseline.data.batches", "baseline"), config.train
    workers = batches.MAX_WORKERS if train.workers is None else train.workers
    batch_bytes = train.batch_size * 3 * (config.model.image_size or _FLORENCE2_SIZE) ** 2
    if problem := batches.shared_memory_problem(workers, batch_bytes):
        raise MumuError(f"{problem} Until then, training uses fewer workers.")
    needed = batches.shared_memory_needed(workers, batch_bytes)
    return f"enough for {workers} workers, which need {needed / 2**20:.0f} MB"


def _disk() -> str:
    places = {"the working folder": Path.cwd(), "the cache": cache_folder().absolute()}
    free = {
        name: shutil.disk_usage(next(filter(Path.exists, (path, *path.parents)))).free
        for name, path in places.items()
    }
    summary = ", ".join(f"{size / _GB:.1f} GB free for {name}" for name, size in free.items())
    if min(free.values()) < _DISK_NEEDED:
        raise MumuError(
            f"{summary}. Free {_DISK_NEEDED // _GB} GB, or put --out, MUMU_CACHE and HF_HOME on another disk."
        )
    return summary


def usable_gpu() -> str:
    torch, devices = require("torch", "baseline"), require("mumu_baseline.devices", "baseline")
    if not torch.cuda.is_available():
        raise MumuError(devices.unusable_gpu() or "There is no NVIDIA GPU, so all work runs on the CPU.")
    name = devices.describe_device(torch.device("cuda"))
    try:
        # A card that is too old counts as available, and fails at its first kernel.
        torch.ones(8, 8, device="cuda").square().sum().item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise MumuError(
            f"torch {torch.__version__} cannot run on {name}: {reason}. "
            f"For a card before Turing: {devices.older_build()}"
        ) from error
    return f"{name}, with torch {torch.__version__}"
