"""A few steps of the default job with a tiny model, on the CPU and on the GPU, and its answers on both."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from mumu_baseline.config import TINY_CONFIG, Config, changed, load_config
from mumu_baseline.loading import Result, load
from mumu_baseline.training.history import History
from mumu_baseline.training.loop import train
from mumu_data import make_demo
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import find_images

# Each device draws other dropout masks.
_SHORT_JOB = {"steps": 4, "batch_size": 2, "accumulation": 2, "workers": 2, "lora": {"dropout": 0}}
_BEST_BOXES = 10


class Difference(NamedTuple):
    subject: str
    largest: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.largest <= self.allowed


class Trial(NamedTuple):
    losses: list[dict[str, float]]
    results: list[Result]


def trial_config() -> Config:
    """The default config's mixed precision, LoRA, crops, workers and validation, on the tiny model."""
    tiny = load_config(TINY_CONFIG, changes={"model": {"tag_statistics": True}})
    return msgspec.structs.replace(tiny, train=changed(load_config().train, _SHORT_JOB))


def run_trials() -> tuple[Trial, Trial]:
    """On the CPU, and on the best device. Each trains its own model, and both predict with the CPU's."""
    with tempfile.TemporaryDirectory(prefix="mumu-doctor-") as scratch:
        cpu_run, gpu_run = Path(scratch, "cpu"), Path(scratch, "gpu")
        demo = make_demo(Path(scratch, "demo"), train_images=16, eval_images=4)
        data, validation = demo.split("train").folder, demo.split("validation").folder
        train(trial_config(), data, gpu_run, validation=validation)
        _train_on_cpu(data, validation, cpu_run)
        images = find_images(validation).values()
        first, second = (
            Trial(_losses(run), load(cpu_run, changes={"boxes": "head"}, device=device).predict([*images]))
            for run, device in ((cpu_run, "cpu"), (gpu_run, None))
        )
        return first, second


def _train_on_cpu(data: Path, validation: Path, out: Path) -> None:
    """In a process of its own, since a process trains on one device."""
    changes = {"train": {"precision": "float32", "workers": 0, "validation_images": 0}}
    (config := out.with_suffix(".yaml")).write_bytes(msgspec.yaml.encode(changed(trial_config(), changes)))
    command = [sys.executable, "-m", "mumu", "train", f"--config={config}", f"--data={data}", f"--out={out}"]
    command += [f"--validation={validation}", "--device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise MumuError(f"Training on the CPU failed.\n{done.stderr.strip()}")


def _losses(run: Path) -> list[dict[str, float]]:
    return msgspec.json.decode((run / "history.json").read_bytes(), type=History).losses


def differences(*trials: Trial) -> list[Difference]:
    """Training is in half precision on a GPU, so its losses get more room than the answers."""
    losses = np.array([[sum(step.values()) for step in trial.losses] for trial in trials])
    tags = [[list(result.tag_probabilities.values()) for result in trial.results] for trial in trials]
    boxes = [list(map(_best_scores, trial.results)) for trial in trials]
    captions = zip(*([result.caption for result in trial.results] for trial in trials), strict=True)
    return [
        Difference("A step's loss, as a share", np.ptp(losses / losses[0], axis=0).max(), 0.02),
        Difference("A tag's probability", np.ptp(tags, axis=0).max(), 1e-3),
        Difference("The score of a good box", np.ptp(boxes, axis=0).max(), 1e-3),
        Difference("Captions", sum(len(set(texts)) > 1 for texts in captions), 0),
    ]


def _best_scores(result: Result) -> list[float]:
    """Boxes with nearly equal scores may swap places, so only the scores are compared."""
    scores = [box.score for box in result.detections]
    return sorted(scores + [0.0] * _BEST_BOXES, reverse=True)[:_BEST_BOXES]
