"""Judging the measurements: parameters, GFLOPs, memory and unity."""

from collections.abc import Iterator

from mumu_scoring.predictions import ModelInfo
from mumu_scoring.reproduction.accounting import blind_spots
from mumu_scoring.reproduction.record import BILLION, MILLION, Measurements, Model, OnePass
from mumu_scoring.reproduction.verdict import Figures, Reason, fail, fail_if, review
from mumu_scoring.rules import Rules

# Shares of what predict() runs that forward_224() must run to count as whole, and to count as most of it.
_WHOLE_PASS, _MAJORITY = 0.9, 0.5
# Beams and long prompts can make the estimate from predict() this many times too high.
_ESTIMATE_ERROR = 3


def measured_figures(measurements: Measurements, rules: Rules) -> Figures:
    """The figures that were measured in full. A partial count would replace the declared one in ranking."""
    model = measurements.model if not any(blind_spots(measurements, rules)) else None
    one_pass = model.one_pass if model and not _gaps_in_pass(model) else None
    return Figures(
        parameters_m=model.parameters / MILLION if model else None,
        gflops_224=one_pass.macs / BILLION if one_pass else None,
        peak_memory_gb=measurements.peak_memory_gb or None,
        device=measurements.device,
    )


def cost_reasons(measurements: Measurements, declared: ModelInfo | None, rules: Rules) -> Iterator[Reason]:
    """Without declared figures, a package is held only to the limits and to what can be measured."""
    yield from blind_spots(measurements, rules)
    if measurements.peak_memory_gb:
        yield from _memory(measurements.peak_memory_gb, measurements.device, declared, rules)
    elif measurements.device == "cuda":
        yield review("not_measured", "The model is on a GPU, where only torch's memory is measured.")
    model = measurements.model
    if model is not None:
        yield from _parameters(model, declared, rules)
    if model is not None and model.predict_macs:
        yield from _gflops(model, declared, rules, is_whole=measurements.counts_all_operators)
        yield from _unity(model)


def _memory(peak: float, device: str, declared: ModelInfo | None, rules: Rules) -> Iterator[Reason]:
    found = f"Peak memory on {device} is {peak:.3g} GB"
    if peak > rules.limits.peak_memory_gb:
        yield fail("memory_over_limit", f"{found}; the limit is {rules.limits.peak_memory_gb:g} GB.")
    elif declared and peak > declared.peak_memory_gb * (1 + rules.reproduction.memory_excess):
        yield review(
            "memory_understated",
            f"{found}, more than {rules.reproduction.memory_excess:.0%} above the declared "
            f"{declared.peak_memory_gb:g} GB. The team may have measured on another device.",
        )


def _is_understated(declared: float, measured: float, tolerance: float) -> bool:
    return declared < measured * (1 - tolerance) * (1 - 1e-12)


def _parameters(model: Model, declared: ModelInfo | None, rules: Rules) -> Iterator[Reason]:
    count, certain = model.parameters / MILLION, model.certain_parameters / MILLION
    found = f"The predictor has {count:.6g} M parameters"
    doubt = f" Without copies, and without tensors that may be constants, it has {certain:.6g} M."
    doubt = doubt if certain < count else ""
    limit, tolerance = rules.limits.parameters_m, rules.reproduction.parameters_understated
    if count > limit:
        yield fail_if(certain > limit, "parameters_over_limit", f"{found}; the limit is {limit:g} M.{doubt}")
    if declared and _is_understated(declared.parameters_m, count, tolerance):
        message = f"{found}, but {declared.parameters_m:g} M were declared.{doubt}"
        yield fail_if(
            _is_understated(declared.parameters_m, certain, tolerance), "parameters_understated", message
        )


def _gaps_in_pass(model: Model) -> list[str]:
    """How forward_224() falls short of one whole pass at 224 pixels."""
    one_pass = model.one_pass
    if one_pass is None:
        return []
    gaps = []
    if min(one_pass.parameter_share, one_pass.compute_share) < _WHOLE_PASS:
        gaps.append(
            f"runs {one_pass.parameter_share:.0%} of the parameters that predict() runs, in layers that "
            f"make up {one_pass.compute_share:.0%} of its cost"
        )
    if one_pass.pixel_share < _WHOLE_PASS:
        gaps.append(f"feeds the image encoder {one_pass.pixel_share:.0%} of the pixels that it should")
    if not gaps and one_pass.macs * _ESTIMATE_ERROR < model.estimated_macs_224:
        gaps.append("costs far less than the same layers do in predict()")
    return gaps


def _skips_most(one_pass: OnePass) -> bool:
    most_parameters = one_pass.parameter_share < _MAJORITY and one_pass.compute_share < _WHOLE_PASS
    return most_parameters or min(one_pass.compute_share, one_pass.pixel_share) < _MAJORITY


def _gflops(model: Model, declared: ModelInfo | None, rules: Rules, *, is_whole: bool) -> Iterator[Reason]:
    """Where the count is not whole, it is only a lower bound, and nothing is estimated from it."""
    estimate, tolerance = model.whole_pass_macs / BILLION, rules.reproduction.gflops_understated
    estimated = f" Going by predict(), a whole pass costs about {estimate:.3g} GFLOPs." if is_whole else ""
    if model.one_pass is None:
        cause = f"failed ({model.one_pass_error})" if model.one_pass_error else "is missing"
        yield review("no_forward_224", f"forward_224() {cause}, so GFLOPs are not known.{estimated}")
        return
    gflops = model.one_pass.macs / BILLION
    if declared and _is_understated(declared.gflops_224, gflops, tolerance):
        cost = f"{gflops:.4g}" if is_whole else f"more than {gflops:.4g}"
        message = f"forward_224() costs {cost} GFLOPs, but {declared.gflops_224:g} were declared."
        yield fail("gflops_understated", message)
    if gaps := _gaps_in_pass(model):
        # A team that declared the whole model's cost gains nothing from a careless forward_224().
        gains = declared is None or _is_understated(declared.gflops_224, estimate, tolerance)
        cost = f" It costs {gflops:.3g} GFLOPs." if is_whole else ""
        message = f"forward_224() {' and '.join(gaps)}.{cost}{estimated}"
        yield fail_if(is_whole and gains and _skips_most(model.one_pass), "forward_224_incomplete", message)


def _unity(model: Model) -> Iterator[Reason]:
    if len(model.encoders) > 1:
        shares = "; ".join(
            f"{one.parameters / MILLION:.4g} M from {one.first_layer}" for one in model.encoders[:10]
        )
        yield review(
            "independent_models",
            f"{len(model.encoders)} separate image encoders saw the pixels. Parameters that serve one alone: "
            f"{shares}. Another {model.shared_parameters / MILLION:.4g} M are shared, or see no image.",
        )
