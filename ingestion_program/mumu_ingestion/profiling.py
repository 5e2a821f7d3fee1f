"""Measuring a package, for the three figures of `model_info`."""

import logging
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mumu_ingestion.copies import count_pixels
from mumu_ingestion.driver import Driver
from mumu_ingestion.errors import PredictorError, RunError
from mumu_ingestion.predicting import open_driver
from mumu_ingestion.session import Session
from mumu_ingestion.watchdog import GB
from mumu_ingestion.weight_headers import count_stored_parameters

log = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]
TRACED_IMAGES = 2
# Watching every operator slows a small model down many times.
TRACING_SLOWDOWN = 10


def no_progress(stage: str, done: int, total: int) -> None:
    """The default callback."""


@dataclass(frozen=True)
class Profile:
    parameters_m: float
    gflops_224: float
    peak_memory_gb: float
    device: str
    predict_gflops: float
    """The cost of a whole predict() call, at the resolution that it really uses."""
    latency_median_s: float
    latency_p95_s: float


@dataclass
class Usage:
    """What plain predict() calls took, with no measuring code beside them."""

    resident_bytes: int = 0
    cuda_bytes: int = 0
    own_cpu_s: float = 0
    other_cpu_s: float = 0
    """CPU time in processes that the package started, whose parameters and operators are not seen."""

    def add_peaks(self, session: Session) -> None:
        self.resident_bytes = max(self.resident_bytes, session.tree.peak_bytes)
        self.cuda_bytes = max(self.cuda_bytes, session.cuda_peak_bytes)

    def timed_predict(self, session: Session, image: Path) -> Any:
        own, others = session.tree.cpu_seconds()
        try:
            answer = session.predict(image)
        finally:
            self.add_peaks(session)
        own_after, others_after = session.tree.cpu_seconds()
        self.own_cpu_s += max(0, own_after - own)
        self.other_cpu_s += max(0, others_after - others)
        return answer


def inspect_model(driver: Driver, images: Sequence[Path]) -> dict[str, Any]:
    """Parameters, operators and unity, as the child finds them while it predicts the first of `images`."""
    session = driver.session()
    with ExitStack() as stack:
        paths = [str(stack.enter_context(driver.offered(image))) for image in images[:TRACED_IMAGES]]
        model = session.ask("measure", session.limits.image_seconds * TRACING_SLOWDOWN, images=paths)
    if not isinstance(model, dict):
        raise PredictorError("died", "The package wrote into the runner's channel.")
    return {**model, "image_pixels": max(map(count_pixels, images))}


def summarize(usage: Usage, seconds: Sequence[float], model: dict[str, Any] | None) -> dict[str, Any]:
    """The stored form of the measurements. A figure that could not be measured is None."""
    # One small tensor on a GPU must not make a CPU model's memory look small, so the weights decide.
    device = str((model or {}).get("device", "cuda" if usage.cuda_bytes else "cpu"))
    peak = usage.cuda_bytes if device == "cuda" else usage.resident_bytes
    ordered = sorted(seconds)
    return {
        "device": device,
        "peak_memory_gb": peak / GB or None,
        "latency_median_s": statistics.median(ordered) if ordered else None,
        "latency_p95_s": ordered[-(len(ordered) // 20) - 1] if ordered else None,
        "usage": asdict(usage),
        "other_runtimes": (model or {}).get("other_runtimes", []),
        "model": model if model and "parameters" in model else None,
    }


def measure_package(
    package: Path,
    images: Sequence[Path],
    *,
    sandbox: bool,
    python: Path | str | None = None,
    predictor: str | None = None,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Run a package without limits, and return the stored form of its measurements."""
    if not images:
        raise RunError("Measuring needs at least one image.")
    usage, seconds = Usage(), []
    with open_driver(package, sandbox=sandbox, python=python, predictor=predictor) as driver:
        for image in images:
            outcome = driver.answer(image, usage.timed_predict)
            if "error" in outcome:
                raise RunError(f"The predictor failed on {image}: {PredictorError(**outcome['error'])}")
            seconds.append(outcome["seconds"])
            progress("Measuring", len(seconds), len(images))
        try:
            model = inspect_model(driver, images)
        except PredictorError as error:
            raise RunError(f"The predictor failed while its operators were counted: {error}") from error
    # The first call warms caches up, and says little about the others.
    measured = summarize(usage, seconds[1:] or seconds, model)
    return {**measured, "stored": asdict(count_stored_parameters(package))}


def profile_package(
    package_folder: Path, images: Sequence[Path], *, python: Path | str | None = None, sandbox: bool = False
) -> Profile:
    """Measure a submission folder, which needs no predictions.json. Pass `sandbox` unless it is your own."""
    measured = measure_package(Path(package_folder), list(map(Path, images)), sandbox=sandbox, python=python)
    model = measured["model"]
    if model is None or not model["parameters"]:
        cause = "".join(f" It loads {name}." for name in measured["other_runtimes"])
        raise RunError(f"The predictor in {package_folder} holds no PyTorch or ONNX model to measure.{cause}")
    if model["one_pass"] is None:
        cause = f"failed: {model['one_pass_error']}" if model["one_pass_error"] else "is missing"
        raise RunError(f"GFLOPs are counted on the predictor's forward_224(), which {cause}.")
    if measured["peak_memory_gb"] is None:
        raise RunError("The model is on a GPU, where only torch's memory can be measured.")
    if unseen := [*model["uncounted"], *measured["other_runtimes"]]:
        log.warning(f"The figures may be too low, for these are not counted: {', '.join(unseen)}.")
    return Profile(
        parameters_m=model["parameters"] / 1e6,
        gflops_224=model["one_pass"]["macs"] / 1e9,
        peak_memory_gb=measured["peak_memory_gb"],
        device=measured["device"],
        predict_gflops=model["predict_macs"] / 1e9,
        latency_median_s=measured["latency_median_s"],
        latency_p95_s=measured["latency_p95_s"],
    )
