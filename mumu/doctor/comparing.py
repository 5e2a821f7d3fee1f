"""A few steps of the tiny model on the CPU and on the GPU, and one model's answers on both."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from mumu_baseline import export_package, load_config, train
from mumu_baseline.config import TINY_CONFIG, parse_changes
from mumu_baseline.runtime.loop import predict_paths
from mumu_baseline.runtime.model import best_device, load_model
from mumu_baseline.runtime.pipeline import Outcome, Pipeline
from mumu_baseline.runtime.settings import SETTINGS_FILE, read_settings
from mumu_baseline.submission.exporting import MODEL_FOLDER
from mumu_baseline.training.history import History
from mumu_data import make_demo
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import find_images

_CHANGES = ("train.steps=4", "train.batch_size=4", "train.validation_images=0", "train.workers=0")
_BEST_BOXES = 10


class Difference(NamedTuple):
    subject: str
    found: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.found <= self.allowed


class Trial(NamedTuple):
    losses: list[dict[str, float]]
    outcomes: list[Outcome]


def run_trials() -> tuple[Trial, Trial]:
    """On the CPU, and on the best device. Each trains its own model, and both predict with the CPU's."""
    with tempfile.TemporaryDirectory(prefix="mumu-doctor-") as scratch:
        folder = Path(scratch)
        demo = make_demo(folder / "demo", train_images=16, eval_images=4)
        data, images = demo.split("train").folder, find_images(demo.split("validation").folder)
        _train_on_cpu(data, folder / "cpu")
        train(load_config(TINY_CONFIG, changes=parse_changes(_CHANGES)), data, folder / "gpu")
        model = export_package(folder / "cpu", folder / "package") / MODEL_FOLDER
        paths = list(images.values())
        return (
            Trial(_losses(folder / "cpu"), _predict(model, paths, torch.device("cpu"))),
            Trial(_losses(folder / "gpu"), _predict(model, paths, best_device())),
        )


def _train_on_cpu(data: Path, out: Path) -> None:
    """In a process of its own, since training takes the GPU whenever it sees one."""
    arguments = [f"--config={TINY_CONFIG}", f"--data={data}", f"--out={out}"]
    command = [sys.executable, "-m", "mumu", "train", *arguments, *(f"--set={each}" for each in _CHANGES)]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise MumuError(f"Training on the CPU failed.\n{done.stderr.strip()}")


def _losses(run: Path) -> list[dict[str, float]]:
    return msgspec.json.decode((run / "history.json").read_bytes(), type=History).losses


def _predict(model: Path, images: Sequence[Path], device: torch.device) -> list[Outcome]:
    settings = read_settings(model / SETTINGS_FILE)
    return list(predict_paths(Pipeline(load_model(model, settings, device), settings), images))


def differences(*trials: Trial) -> list[Difference]:
    """Training may use TF32 and amplifies rounding, so its losses get more room than the answers."""
    losses = np.array([[sum(step.values()) for step in trial.losses] for trial in trials])
    tags = [[list(each.tag_probabilities.values()) for each in trial.outcomes] for trial in trials]
    boxes = [list(map(_best_scores, trial.outcomes)) for trial in trials]
    captions = zip(*([each.result["caption"] for each in trial.outcomes] for trial in trials), strict=True)
    return [
        Difference("A step's loss, as a share", np.ptp(losses / losses[0], axis=0).max(), 0.02),
        Difference("A tag's probability", np.ptp(tags, axis=0).max(), 1e-3),
        Difference("The score of a good box", np.ptp(boxes, axis=0).max(), 1e-3),
        Difference("Captions", sum(len(set(texts)) > 1 for texts in captions), 0),
    ]


def _best_scores(outcome: Outcome) -> list[float]:
    """Boxes with nearly equal scores may swap places, so only the scores are compared."""
    scores = [box["score"] for box in outcome.result["detections"]]
    return sorted(scores + [0.0] * _BEST_BOXES, reverse=True)[:_BEST_BOXES]
