"""`starter`: OWL-ViT with small heads that ship with MUMU. README.md in this folder is its model card."""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from mumu_baseline.runs import MODEL_FOLDER, Run, digest_of
from mumu_scoring.common.atomic import scratch_folder, swap_folder
from mumu_scoring.common.cache import cached_folder
from mumu_scoring.common.errors import MumuError, require
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.project_files import cache_folder

logger = logging.getLogger(__name__)

STARTER = "starter"
SHIPPED = Path(__file__).with_name("heads")
# The detector's heads are stored as differences from exactly these weights.
_BASE = "google/owlvit-base-patch32", "cbc355fb364588351c5d51c7f74465e8e7ec6f72"
_WEIGHTS_FILE = "weights.npz"
_LEVELS, _DIFFERENCE_LEVELS = 127, 31
# Smaller matrices stay exact. Among them are means, which a byte would miss by more than photos differ.
_MIN_ROUNDED_VALUES = 2**14


def starter_folder() -> Path:
    """An ordinary checkpoint in the cache. The first call downloads OWL-ViT."""
    return (
        cached_folder(cache_folder() / STARTER / digest_of(_BASE, fingerprint(SHIPPED)), _assemble) / STARTER
    )


def _pretrained() -> tuple[Any, dict[str, np.ndarray]]:
    """The image tower, and the detector's heads under their names in the weights file."""
    building = require("mumu_baseline.building", "baseline")
    from mumu_baseline.runtime.models.owl import load_detector
    from mumu_baseline.runtime.models.pretrained import Pretrained

    with building.model_errors(_BASE[0]):
        tower, heads = load_detector(Pretrained(*_BASE).resolve())
    return tower, {f"detector/{name}": value.numpy() for name, value in heads.items()}


def _assemble(entry: Path) -> None:
    logger.info("Preparing %s, once. It downloads %s (0.6 GB) if that is not here yet.", STARTER, _BASE[0])
    tower, pretrained = _pretrained()
    from safetensors.numpy import save_file

    tower.save_pretrained((folder := entry / STARTER) / "vision")
    for path in set(SHIPPED.iterdir()) - {SHIPPED / _WEIGHTS_FILE}:
        shutil.copyfile(path, folder / path.name)
    files: dict[str, dict[str, np.ndarray]] = {}
    with np.load(SHIPPED / _WEIGHTS_FILE) as stored:
        for key in (key for key in stored if "/" in key):
            file, name = key.split("/")
            values = stored[key] * stored.get(f"{file}.{name}.scales", 1) + pretrained.get(key, 0)
            files.setdefault(file, {})[name] = np.asarray(values, np.float32)
    for file, tensors in files.items():
        save_file(tensors, folder / f"{file}.safetensors", {"format": "pt"})


def store_starter(run: Run) -> None:
    """Replace the shipped heads with those of a run. A value of a large matrix gets one byte."""
    from safetensors.numpy import load_file

    if (run.info.base_model, run.info.base_revision) != _BASE or not run.config.train.freeze_image_encoder:
        raise MumuError(f"{STARTER} must be trained on the frozen tower of {_BASE[0]} at {_BASE[1]}.")
    pretrained, arrays = _pretrained()[1], dict[str, Any]()
    with scratch_folder(SHIPPED) as scratch:
        for path in filter(Path.is_file, sorted((run.folder / MODEL_FOLDER).iterdir())):
            if path.suffix != ".safetensors":
                shutil.copyfile(path, scratch / path.name)
                continue
            for name, values in load_file(path).items():
                key = f"{path.stem}/{name}"
                arrays[key] = values = values - pretrained.get(key, 0)
                if values.ndim == 2 and values.size >= _MIN_ROUNDED_VALUES:
                    levels = _DIFFERENCE_LEVELS if key in pretrained else _LEVELS
                    scales = np.abs(values).max(axis=1, keepdims=True).clip(1e-12) / levels
                    arrays[key] = np.rint(values / scales).astype(np.int8)
                    arrays[f"{path.stem}.{name}.scales"] = scales
        np.savez_compressed(scratch / _WEIGHTS_FILE, **arrays)
        swap_folder(scratch, SHIPPED)
