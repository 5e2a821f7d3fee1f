"""Whether the measured model is all that the predictor uses: its work, its files and its memory."""

from collections.abc import Iterator

from mumu_scoring.reproduction.record import MILLION, VALUE_BYTES, Measurements, Model
from mumu_scoring.reproduction.verdict import Reason, review
from mumu_scoring.rules import Rules
from mumu_scoring.submission.findings import quoted
from mumu_scoring.submission.package import GB, MB

_OUTSIDE_CPU_SHARE, _OUTSIDE_CPU_SECONDS = 0.1, 0.05
# Room for code, a tokenizer and a few pictures, on disk; and for the libraries' tables, in memory.
_USUAL_BYTES = 4 * MB
# Room in memory for anchors, position tables and the last image, beside the model's own size.
_HELD_SHARE, _HELD_BYTES_PER_PIXEL = 0.1, 24
# Room for pre- and post-processing: four copies of the pixels in float64, and the model's outputs.
_CALL_BYTES, _CALL_BYTES_PER_PIXEL, _CALL_BYTES_PER_MAC = 16 * MB, 100, 0.01
# Room for Python and the runtimes' libraries, and for the copies that loading and the allocator keep.
_RUNTIME_BYTES, _RESIDENT_FACTOR = 2 * GB, 4


def blind_spots(measurements: Measurements, rules: Rules) -> Iterator[Reason]:
    """The reasons why the counted parameters and GFLOPs may be only a part."""
    yield from _unseen_work(measurements)
    model = measurements.model
    if model is not None and model.state_size:
        yield from _files(measurements, model, rules.reproduction.parameters_understated)
    # Another runtime has a reason of its own, and needs memory too.
    if model is not None and model.predict_macs and not measurements.other_runtimes:
        yield from _memory(measurements, model)


def _unseen_work(measurements: Measurements) -> Iterator[Reason]:
    model, usage = measurements.model, measurements.usage
    if measurements.other_runtimes:
        runtimes = ", ".join(measurements.other_runtimes)
        message = f"The predictor loads {runtimes}, whose parameters and GFLOPs are not counted."
        yield review("not_measured", message)
    elif model is None or not model.parameters or not (model.predict_macs or model.uncounted):
        message = "No PyTorch or ONNX model was seen to run, so its size and cost are not known."
        yield review("not_measured", message)
    elif not model.encoders and not model.uncounted:
        message = "No layer that was counted takes the pixels, so something else may read the image."
        yield review("no_image_encoder", message)
    if model is not None and model.uncounted:
        message = f"These could not be counted, so GFLOPs are not known: {', '.join(model.uncounted[:20])}."
        if any(".nchwc." in name for name in model.uncounted):
            message += " The graph was saved with ORT_ENABLE_ALL. Ship it as it was before that step."
        yield review("operators_uncounted", message)
    if usage.other_cpu_s > max(_OUTSIDE_CPU_SECONDS, _OUTSIDE_CPU_SHARE * usage.own_cpu_s):
        share = usage.other_cpu_s / (usage.other_cpu_s + usage.own_cpu_s)
        message = f"{share:.0%} of predict()'s CPU time went to other processes, where nothing is counted."
        yield review("work_in_other_processes", message)


def _files(measurements: Measurements, model: Model, tolerance: float) -> Iterator[Reason]:
    stored, allowed = measurements.stored, _USUAL_BYTES + tolerance * model.parameters * VALUE_BYTES
    if model.state_size < stored.at_least * (1 - tolerance):
        excess = (
            f"The weight files hold at least {stored.at_least / MILLION:.6g} M values, of which only "
            f"{model.state_size / MILLION:.6g} M are in a model that was measured."
        )
    elif measurements.unaccounted_bytes > allowed:
        excess = (
            f"The files hold {_size(measurements.unaccounted_bytes)} beside the model that was measured, "
            f"where {_size(allowed)} are allowed. Look at {', '.join(map(quoted, stored.largest_opaque))}."
        )
    elif model.opened_bytes > allowed:
        excess = f"predict() opens {_size(model.opened_bytes)} of files outside the package."
    else:
        return
    causes = "That may be data that is not needed, or weights that work outside torch and ONNX Runtime."
    yield review("weights_unaccounted", f"{excess} {causes}")


def _memory(measurements: Measurements, model: Model) -> Iterator[Reason]:
    model_bytes, pixels = model.parameters * VALUE_BYTES, model.image_pixels + model.predict_pixels
    held = _USUAL_BYTES + _HELD_SHARE * model_bytes + _HELD_BYTES_PER_PIXEL * pixels
    call = (
        _CALL_BYTES + model_bytes + _CALL_BYTES_PER_PIXEL * pixels + _CALL_BYTES_PER_MAC * model.predict_macs
    )
    # CUDA's libraries take gigabytes of the host's memory.
    resident = (
        measurements.usage.resident_bytes
        if measurements.device == "cpu" and not measurements.usage.cuda_bytes
        else 0
    )
    for what, size, explained in (
        ("The predictor keeps {} in arrays and tensors that are no parameters", model.held_bytes, held),
        ("A predict() call allocates {} in Python and NumPy", model.call_bytes, call),
        ("The process takes {}", resident, _RUNTIME_BYTES + _RESIDENT_FACTOR * call),
    ):
        if size > explained:
            yield review(
                "memory_unexplained",
                f"{what.format(_size(size))}. A model of {model.parameters / MILLION:.4g} M parameters "
                f"explains {_size(explained)}. The rest may be a cache, or weights that are not counted.",
            )
            return


def _size(count: float) -> str:
    return f"{count / MB:,.1f} MB"
