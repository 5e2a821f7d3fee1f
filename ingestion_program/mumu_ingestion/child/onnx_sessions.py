"""Watches every run of every ONNX Runtime session in the process."""

from __future__ import annotations

import gc
import shutil
import tempfile
import threading
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import _pybind_state as native

from .dataflow import SMALLEST_IMAGE, VALUE_BYTES, Origin, Trace, Value, Weight
from .memory import Holding
from .onnx_model import OnnxModel

_RUNS = ("run", "run_with_ort_values", "run_with_iobinding", "run_with_ortvaluevector", "run_async")
_BINDS = ("bind_input", "bind_ortvalue_input")


class OnnxSessions:
    def __init__(self) -> None:
        self._weights: dict[Any, Weight] = {}
        self.unseen: set[str] = set()
        """What could not be counted, with the cause."""
        self._folder = Path(tempfile.mkdtemp(prefix="mumu-onnx-"))
        self._by_source: dict[Any, OnnxModel] = {}
        self._by_session: dict[Any, OnnxModel | None] = {}
        self._runs: list[tuple[OnnxModel, dict[str, Value], Trace]] = []
        self._bound: dict[Any, dict[str, Any]] = defaultdict(dict)
        self._lock = threading.RLock()
        self._is_repeating = False
        self._find_sessions()

    @property
    def weights(self) -> list[Weight]:
        return list(self._weights.values())

    @property
    def state_size(self) -> int:
        """As many values as the models' files can be taken to hold."""
        values = sum(tensor.values for tensor in self._stored_tensors()) + self._graph_bytes() // VALUE_BYTES
        return max(values, self.state_bytes // VALUE_BYTES)

    @property
    def state_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self._stored_tensors()) + self._graph_bytes()

    def _stored_tensors(self) -> Iterable[Holding]:
        return ChainMap(*(model.stored for model in self._by_source.values())).values()

    def _graph_bytes(self) -> int:
        return sum(model.graph_bytes for model in self._by_source.values())

    def _find_sessions(self) -> None:
        for session in gc.get_objects():
            handle = issubclass(type(session), onnxruntime.InferenceSession) and vars(session).get("_sess")
            if handle and handle not in self._by_session and not self._is_own_copy(session):
                self._by_session[handle] = None
                with self._noting_faults():
                    self._by_session[handle] = self._model_of(session)

    def _is_own_copy(self, session: Any) -> bool:
        return self._folder in Path(session._model_path or "").parents

    def _model_of(self, session: Any) -> OnnxModel:
        path = Path(session._model_path).resolve() if session._model_path else None
        source = (path, path.stat().st_mtime_ns) if path else hash(session._model_bytes)
        if source not in self._by_source:
            name = path.stem.replace(".", "_") if path else f"model{len(self._by_source) + 1}"
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            self._by_source[source] = OnnxModel(session, name, folder, self._weights)
        return self._by_source[source]

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """The team's own session works, so a fault of the copy must not reach the predictor."""
        try:
            yield
        except Exception as error:
            self.unseen.add(f"an ONNX model that cannot be run again ({str(error)[:300]})")

    @contextmanager
    def watching(self, trace: Trace) -> Iterator[None]:
        def run(name: str, original: Callable[..., Any], session: Any, *arguments: Any) -> Any:
            result = original(session, *arguments)
            with self._lock:
                if not self._is_repeating:
                    self._repeat(session, name, arguments, trace)
            return result

        def bind(_: str, original: Callable[..., Any], binding: Any, name: str, *value: Any) -> Any:
            self._bound[binding].pop(name, None)
            if len(value) == 1:  # The other form gives an address.
                self._bound[binding][name] = value[0]
            return original(binding, name, *value)

        with _wrapped(native.InferenceSession, _RUNS, run), _wrapped(native.SessionIOBinding, _BINDS, bind):
            yield

    def _repeat(self, session: Any, method: str, arguments: Any, trace: Trace) -> None:
        if session not in self._by_session:
            self._find_sessions()
        model = self._by_session.get(session)
        feeds = self._bound[arguments[0]] if method == "run_with_iobinding" else _feeds_in(arguments)
        if session not in self._by_session or feeds is None:
            self.unseen.add(f"ONNX Runtime through its native {method}()")
        elif model is not None:
            with self._noting_faults():
                feeds = {name: one.numpy() if hasattr(one, "numpy") else one for name, one in feeds.items()}
                self._is_repeating = True
                try:
                    model.repeat(feeds)
                finally:
                    self._is_repeating = False
                arrays = {name: np.asarray(value) for name, value in feeds.items()}
                inputs = {name: Value(str(one.dtype), [*one.shape], Origin()) for name, one in arrays.items()}
                self._runs.append((model, inputs, trace))

    def finish(self) -> None:
        """Add the runs to their traces. The profile can be read only once, at the end."""
        for model, inputs, trace in self._runs:
            with self._noting_faults():
                model.count_next_run(inputs, trace)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def scrambling() -> Any:
    """Give every model noise for its input, so that no output depends on the image.

    Each image gets the same noise. Fresh noise could give an honest model's few tags back by chance.
    """
    generator = np.random.default_rng(0)

    def run(name: str, original: Callable[..., Any], session: Any, *arguments: Any) -> Any:
        if name != "run":
            raise RuntimeError(f"The inputs of {name}() cannot be replaced.")
        outputs, feeds, options = arguments
        noise = {key: _noise(value, generator) for key, value in feeds.items()}
        return original(session, outputs, noise, options)

    return _wrapped(native.InferenceSession, _RUNS, run)


def _noise(value: Any, generator: np.random.Generator) -> Any:
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if array.size < SMALLEST_IMAGE or not (array.dtype.kind == "f" or array.dtype.name.endswith("int8")):
        return value
    shape = array.shape
    noise = (
        4 * generator.standard_normal(shape) if array.dtype.kind == "f" else generator.integers(0, 256, shape)
    )
    return noise.tolist() if isinstance(value, list) else noise.astype(array.dtype)


def _feeds_in(arguments: Any) -> dict[str, Any] | None:
    return next((one for one in arguments if isinstance(one, dict)), None)


@contextmanager
def _wrapped(owner: type, names: tuple[str, ...], wrapper: Callable[..., Any]) -> Iterator[None]:
    def method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: wrapper(name, original, *arguments)

    with ExitStack() as stack:
        for name in vars(owner).keys() & set(names):
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, method(name, getattr(owner, name)))
        yield
