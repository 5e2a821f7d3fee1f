"""Answers the runner's requests, one JSON object a line."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .inspection import Inspector
from .loading import load_predictor

REPLY_MARK = b"mumu-reply "
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_OTHER_RUNTIMES = (
    "MNN", "ai_edge_litert", "catboost", "coremltools", "ctranslate2", "executorch", "jax", "lightgbm",
    "llama_cpp", "mediapipe", "mlx", "mxnet", "ncnn", "onnxruntime", "onnxruntime_genai", "openvino",
    "paddle", "tensorflow", "tensorrt", "tflite_runtime", "tinygrad", "tvm", "xgboost",
)  # fmt: skip


def plain(value: Any) -> Any:
    """What `json` cannot write by itself: NumPy and torch values, sets and other mappings."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (set, frozenset)):
        return sorted(value)
    raise TypeError(f"predict() returned a {type(value).__name__}, which predictions.json cannot hold")


class Worker:
    """Each public method is a request."""

    def __init__(self) -> None:
        self.package = ""
        self._predictor: Any = None
        self._inspector: Any = None

    def ping(self) -> None:
        """Shows that Python has started, before any of the package's code runs."""

    def load(self, package: str, predictor: str | None) -> str:
        self.package = package
        self._predictor = load_predictor(Path(package), predictor)
        return type(self._predictor).__name__

    def predict(self, image: str) -> Any:
        return self._predictor.predict(image)

    def measure(self, images: list[str]) -> dict[str, Any]:
        found: dict[str, Any] = {"other_runtimes": []}
        others = set(_OTHER_RUNTIMES)
        if "torch" in sys.modules or "onnxruntime" in sys.modules:
            self._inspector = Inspector(self._predictor, self.package)
            found = self._inspector.measure(images)
            others -= {"onnxruntime"} if self._inspector.watches_onnx else set()
        found["other_runtimes"] += sorted(others.intersection(sys.modules))
        return found

    def predict_scrambled(self, image: str) -> Any:
        return self._inspector.predict_scrambled(image)

    def finish(self) -> None:
        """Let the package clean up as it would at exit, so that the runner sees what it leaves behind."""
        self._predictor = self._inspector = None
        atexit._run_exitfuncs()


class _CudaPeak:
    """The most that torch allocated, even if the package resets torch's own record."""

    def __init__(self) -> None:
        self._most = 0
        self._guarded = False

    def read(self) -> int:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is not None and cuda.is_initialized():
            self._most = max(self._most, sum(map(cuda.max_memory_allocated, range(cuda.device_count()))))
            if not self._guarded:
                self._guard(cuda)
        return self._most

    def _guard(self, cuda: Any) -> None:
        reset = cuda.reset_peak_memory_stats

        def read_then_reset(*arguments: Any, **options: Any) -> None:
            self.read()
            reset(*arguments, **options)

        cuda.reset_peak_memory_stats = cuda.memory.reset_peak_memory_stats = read_then_reset
        self._guarded = True


def _own_peak_bytes() -> int:
    """Only macOS keeps a process's peak where the runner cannot read it."""
    if sys.platform != "darwin":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _take_channel() -> tuple[BinaryIO, BinaryIO]:
    """Keep standard input and output for the runner. What the package prints goes to standard error."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def _tie_processes_together() -> None:
    """Die with the runner, and adopt orphans, so that a daemon stays in the tree that the runner watches."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            prctl = ctypes.CDLL(None).prctl
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _describe(error: BaseException, package: str) -> dict[str, str]:
    own_folder = str(Path(__file__).parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((own_folder, "<frozen"))
    ]
    message = "".join(traceback.format_exception_only(type(error), error)).strip()
    where = "".join(traceback.format_list(frames[-4:]))
    if package:  # The copy's path means nothing to the reader.
        message, where = (text.replace(package + os.sep, "") for text in (message, where))
    return {"message": message[:2000], "where": where[-2000:]}


def serve() -> None:
    requests, replies = _take_channel()
    _tie_processes_together()
    worker, cuda_peak = Worker(), _CudaPeak()
    for line in requests:
        request = json.loads(line)
        try:
            outcome = '"value":' + json.dumps(getattr(worker, request.pop("do"))(**request), default=plain)
        except BaseException as error:  # sys.exit() in a predictor is a crash like any other.
            outcome = '"error":' + json.dumps(_describe(error, worker.package))
        peaks = f'"cuda_bytes":{cuda_peak.read()},"own_bytes":{_own_peak_bytes()}'
        replies.write(b"\n" + REPLY_MARK + f"{{{outcome},{peaks}}}\n".encode())
        replies.flush()
    os._exit(0)
