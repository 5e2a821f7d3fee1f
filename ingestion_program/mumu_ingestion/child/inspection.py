"""Parameters, GFLOPs and unity of a loaded predictor."""

from __future__ import annotations

import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from .dataflow import VALUE_BYTES, Trace, Weight
from .memory import Holding, find_holdings, watch_call

_PIXELS_224 = 224 * 224
# A branch is an image encoder of its own once this many parameters, or this share of them, serve it alone.
_ENCODER_PARAMETERS = 100_000
_ENCODER_SHARE = 0.02
_UNSEEN_SHARE = 0.01
_COMPONENT_SHARE = 0.2
_MAX_COMPONENTS = 24


def _total(weights: Iterable[Weight]) -> int:
    return sum(weight.size for weight in weights)


class Inspector:
    def __init__(self, predictor: Any, package: str = ".") -> None:
        self._predictor, self._package = predictor, package
        self._holdings = find_holdings()  # First, since the counters hold copies of the model.
        self._inventory: Any = None
        self._sessions: Any = None
        self.watches_onnx = "onnxruntime" in sys.modules
        if "torch" in sys.modules:
            from .weight_inventory import WeightInventory

            self._inventory = WeightInventory(predictor)

    @contextmanager
    def _watching(self, *, scramble: bool = False) -> Iterator[Trace]:
        trace = Trace()
        with ExitStack() as stack:
            if self._inventory:
                from .tracing import TorchTrace

                trace = TorchTrace(self._inventory, scramble=scramble)
                stack.enter_context(trace.watching())
            if self.watches_onnx:
                from .onnx_sessions import scrambling

                stack.enter_context(scrambling() if scramble else self._sessions.watching(trace))
            yield trace

    def measure(self, images: list[str]) -> dict[str, Any]:
        traces, answers = [], []
        with ExitStack() as stack:
            if self.watches_onnx:
                from .onnx_sessions import OnnxSessions

                self._sessions = stack.enter_context(closing(OnnxSessions()))
            for image in images:
                with self._watching() as trace:
                    answers.append(self._predictor.predict(image))
                traces.append(trace)
            one_pass, one_pass_error = self._trace_one_pass()
            if self._sessions:
                self._sessions.finish()
        summary = self._summary(traces, one_pass)
        # The package's own files are accounted for by their sizes.
        own_paths = [Path(self._package), Path(images[0])]
        call_bytes, opened_bytes = watch_call(lambda: self._predictor.predict(images[0]), own_paths)
        summary.update(call_bytes=call_bytes, opened_bytes=opened_bytes)
        return {"answers": answers, "one_pass_error": one_pass_error, **summary}

    def _summary(self, traces: list[Trace], one_pass: Trace | None) -> dict[str, Any]:
        calls, holders = _merge(traces), [one for one in (self._inventory, self._sessions) if one]
        weights = [weight for holder in holders for weight in holder.weights]
        counted = [weight for weight in weights if weight.is_parameter or weight in calls.cheapest_call]
        used = [weight for weight in counted if weight in calls.reached_by]
        plain_tensors = _total(weight for weight in counted if not weight.is_parameter)
        encoders = _encoders(calls, used)
        devices: Counter[str] = Counter()
        for weight in counted:
            devices[weight.device] += weight.size
        return {
            "other_runtimes": sorted(self._sessions.unseen)[:10] if self._sessions else [],
            "device": max(devices, key=devices.__getitem__, default="cpu"),
            "parameters": _total(counted),
            "certain_parameters": _certain_parameters(weights, calls),
            "state_size": sum(holder.state_size for holder in holders) + plain_tensors,
            "state_bytes": sum(holder.state_bytes for holder in holders) + plain_tensors * VALUE_BYTES,
            "held_bytes": _held_bytes(self._holdings, set(weights).difference(counted), used),
            "predict_macs": round(statistics.mean(trace.macs for trace in traces)),
            "predict_pixels": _pixels_seen(calls),
            "estimated_macs_224": _estimate_one_pass(calls),
            "uncounted": _uncounted([calls, *([one_pass] if one_pass else [])], counted),
            "one_pass": _compare(one_pass, calls, used) if one_pass else None,
            "encoders": [{"first_layer": first.name, "parameters": own} for first, own in encoders.items()],
            "shared_parameters": _total(used) - sum(encoders.values()),
            "components": _components(counted, calls, one_pass),
        }

    def _trace_one_pass(self) -> tuple[Trace | None, str | None]:
        if not callable(getattr(self._predictor, "forward_224", None)):
            return None, None
        try:
            with self._watching() as trace:
                self._predictor.forward_224()
        except Exception as error:
            return None, f"{type(error).__name__}: {error}"[:1000]
        return trace, None

    def predict_scrambled(self, image: str) -> Any:
        """Predict with noise for every layer's output. What survives that does not come from the model."""
        with self._watching(scramble=True):
            return self._predictor.predict(image)


def _merge(traces: list[Trace]) -> Trace:
    merged = Trace()
    for trace in traces:
        merged.uncounted.update(trace.uncounted)
        merged.called_matrices |= trace.called_matrices
        for weight, encoders in trace.reached_by.items():
            merged.reached_by[weight] |= encoders
    # These must describe one image, or the pixels would not belong to the costs.
    for trace in reversed(traces):
        merged.cheapest_call.update(trace.cheapest_call)
        merged.first_layers.update(trace.first_layers)
        merged.input_pixels.update(trace.input_pixels)
    return merged


def _held_bytes(holdings: list[Holding], uncounted: Iterable[Weight], used: list[Weight]) -> int:
    """The data that is no parameter. Each weight that runs may have one copy, as in a kept checkpoint."""
    copies, total = Counter(weight.size for weight in used), 0
    for values, size in (*holdings, *((weight.size, weight.varying_bytes) for weight in uncounted)):
        copies[values] -= 1
        total += size if copies[values] < 0 else 0
    return total


def _certain_parameters(weights: list[Weight], calls: Trace) -> int:
    """The count that no honest team could undercut: no tensor that may be a constant, and no copies."""
    parameters = [
        w for w in weights if w.is_parameter and (not w.may_be_constant or w in calls.cheapest_call)
    ]
    distinct = {weight.fingerprint or weight: weight for weight in parameters}.values()
    # Converting an output layer unties it from the embedding of the same shape.
    converted = {w for w in distinct if w.is_converted and w.shapes and calls.cheapest_call.get(w) != 0}
    plain = {_sides(weight) for weight in distinct if weight not in converted}
    untied = {_sides(weight): weight for weight in converted if _sides(weight) in plain}
    return _total(distinct) - _total(untied.values())


def _sides(weight: Weight) -> tuple[int, ...]:
    return tuple(sorted(weight.shapes[0])) if weight.shapes else ()


def _encoders(calls: Trace, used: list[Weight]) -> dict[Weight, int]:
    """The first layer of each separate image encoder, with the parameters that only its pixels reach."""
    own: Counter[Weight] = Counter()
    for weight in used:
        if len(calls.reached_by[weight]) == 1:
            own[next(iter(calls.reached_by[weight]))] += weight.size
    least = min(_ENCODER_PARAMETERS, _ENCODER_SHARE * _total(used))
    ranked = own.most_common()
    return dict(ranked[:1] + [(first, size) for first, size in ranked[1:] if size >= least])


def _stem(calls: Trace) -> Weight | None:
    """The first layer that leads to the most parameters. Others may take text embeddings or statistics."""

    def reach(first: Weight) -> int:
        return _total(weight for weight, firsts in calls.reached_by.items() if first in firsts)

    return max(calls.first_layers, key=reach, default=None)


def _pixels_seen(calls: Trace) -> int:
    stem = _stem(calls)
    return 0 if stem is None else calls.first_layers[stem]


def _estimate_one_pass(calls: Trace) -> int:
    """A low estimate from predict() alone: each layer's cheapest call, scaled down to 224 x 224 pixels."""
    return round(sum(calls.cheapest_call.values()) * min(1, _PIXELS_224 / max(_pixels_seen(calls), 1)))


def _compare(one_pass: Trace, calls: Trace, used: list[Weight]) -> dict[str, Any]:
    """How much of what predict() runs forward_224() runs too."""
    covered = [weight for weight in used if weight in one_pass.reached_by]
    covered_macs = sum(
        macs for weight, macs in calls.cheapest_call.items() if weight in one_pass.cheapest_call
    )
    stem, pixel_share = _stem(calls), 1.0
    if stem is not None and stem in one_pass.input_pixels:
        pixel_share = min(1, one_pass.input_pixels[stem] / max(1, min(_PIXELS_224, calls.input_pixels[stem])))
    return {
        "macs": one_pass.macs,
        "parameter_share": _total(covered) / max(_total(used), 1),
        "compute_share": covered_macs / max(sum(calls.cheapest_call.values()), 1),
        "pixel_share": pixel_share,
    }


def _uncounted(traces: list[Trace], counted: list[Weight]) -> list[str]:
    names = {name for trace in traces for name in trace.uncounted}
    # A layer that ran while torch saw no use of its matrix runs a kernel of its own.
    unseen = [weight for weight in traces[0].called_matrices if weight not in traces[0].reached_by]
    if _total(unseen) > _UNSEEN_SHARE * _total(counted):
        names.add(
            f"whatever uses {max(unseen, key=lambda weight: weight.size).name} outside torch's operators"
        )
    return sorted(names)


def _components(counted: list[Weight], calls: Trace, one_pass: Trace | None) -> list[dict[str, Any]]:
    """Parameters by module. Large modules are opened until their parts are numbered layers."""
    groups = _grouped(counted, 1)
    for depth in range(2, 8):
        for name, members in list(groups.items()):
            parts = _grouped(members, depth)
            is_stack = depth > 2 and all(part.rpartition(".")[2].isdigit() for part in parts)
            is_large = _total(members) > _COMPONENT_SHARE * _total(counted) and name.count(".") == depth - 2
            if is_large and not is_stack and len(groups) + len(parts) <= _MAX_COMPONENTS:
                del groups[name]
                groups.update(parts)
    return [
        {
            "name": name,
            "parameters": _total(members),
            "in_predict": _total(one for one in members if one in calls.reached_by),
            "in_one_pass": _total(one for one in members if one_pass and one in one_pass.reached_by),
        }
        for name, members in sorted(groups.items(), key=lambda group: -_total(group[1]))[:_MAX_COMPONENTS]
    ]


def _grouped(weights: list[Weight], depth: int) -> dict[str, list[Weight]]:
    groups = defaultdict(list)
    for weight in weights:
        path = weight.name.split(".")
        groups[".".join((path[:-1] or path)[:depth])].append(weight)
    return dict(groups)
