"""Opening and running one ONNX graph."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

Arrays = dict[str, np.ndarray]


def _threads() -> int:
    """As torch chooses. With 0, ONNX Runtime takes every core, whichever the process may use."""
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(chosen)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if allowed == os.cpu_count() else allowed


class Graph:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _threads()
        # One graph's idle threads must not spin while the next graph runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Convolutions' 8-bit kernels are then restored once, and not in every run.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]

    def empty_inputs(self) -> Arrays:
        """Each float input, with a length of 0 where the length may vary."""
        return {
            each.name: np.zeros([side if isinstance(side, int) else 0 for side in each.shape], np.float32)
            for each in self._session.get_inputs()
            if each.type == "tensor(float)"
        }

    def run(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))
