"""`mumu profile` and `mumu reproduce`."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mumu.commands.options import AsJson, RulesFile, Skip, skipped_metrics
from mumu.console import note, say, say_json, say_table, show_progress
from mumu_ingestion.defaults import IMAGE_SECONDS, LOAD_SECONDS, PROBES

if TYPE_CHECKING:
    from mumu_scoring.reproduction.record import Measurements
    from mumu_scoring.reproduction.verdict import Figures, Reason, Verdict

_FIGURES = ("parameters_m", "gflops_224", "peak_memory_gb")

Predictor = Annotated[
    str | None, typer.Option(metavar="CLASS", help="The predictor class, if inference.py has several.")
]
TeamPython = Annotated[
    str | None, typer.Option(metavar="EXE", help="Use this environment, and install no requirements.txt.")
]
NoSandbox = Annotated[
    bool, typer.Option("--no-sandbox", help="Let the package's code reach your files and the network.")
]


def _above_zero(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1e9:
        raise typer.BadParameter("It must be a number above zero.")
    return value


def _amount(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text, callback=_above_zero)


ImageTimeout = Annotated[float, _amount("SECONDS", "The time for one image.")]
LoadTimeout = Annotated[float, _amount("SECONDS", "The time for loading the model.")]


def profile(
    target: Annotated[
        Path, typer.Argument(metavar="RUN_OR_SUB", help="A training run, a submission folder or a ZIP.")
    ],
    images: Annotated[Path | None, typer.Option(metavar="DIR", help="Images to measure on.")] = None,
    sample: Annotated[int, typer.Option(min=1, metavar="N", help="How many images.")] = 5,
    python: Annotated[str | None, typer.Option(metavar="EXE", help="Another environment's Python.")] = None,
    no_sandbox: NoSandbox = False,
    predictor: Predictor = None,
    rules: RulesFile = None,
    as_json: AsJson = False,
) -> None:
    """Measure the three model_info figures of a model. A package's code runs in a sandbox."""
    import msgspec

    from mumu.reproduce.profiling import profile_target
    from mumu_scoring.rules import load_rules

    with show_progress() as progress:
        profiled = profile_target(
            target,
            images,
            load_rules(rules),
            sample=sample,
            sandbox=not no_sandbox,
            python=python,
            predictor=predictor,
            progress=progress,
        )
    if as_json:
        rest = {
            "declared": profiled.declared,
            "reasons": profiled.reasons,
            "measurements": profiled.measurements,
        }
        say_json({**msgspec.to_builtins(profiled.figures), **msgspec.to_builtins(rest)})
        return
    _say_figures(profiled.figures, profiled.declared, profiled.measurements)
    if profiled.reasons:
        say("\nA reproduction by the organizers would find:")
        _say_reasons(profiled.reasons)


def reproduce(
    submission: Annotated[Path, typer.Argument(metavar="SUB", help="A team's ZIP, or its folder.")],
    images: Annotated[
        Path, typer.Option(metavar="DIR", help="The phase's images or split, or an audit set.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the verdict goes. A cut run resumes here.")],
    reference: Annotated[
        Path | None, typer.Option(metavar="REF", help="Judge by the change in A, B and C, not by agreement.")
    ] = None,
    test_reference: Annotated[
        Path | None, typer.Option(metavar="REF", help="For an audit set: the test set to compare with.")
    ] = None,
    python: TeamPython = None,
    no_sandbox: NoSandbox = False,
    predictor: Predictor = None,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run N images, not all.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**53, metavar="N", help="Chooses the images. Random by default.")
    ] = None,
    probes: Annotated[
        int, typer.Option(min=4, max=1000, metavar="N", help="Images whose copies are run too.")
    ] = PROBES,
    deadline: Annotated[float | None, _amount("SECONDS", "Stop the whole run after this long.")] = None,
    image_timeout: ImageTimeout = IMAGE_SECONDS,
    load_timeout: LoadTimeout = LOAD_SECONDS,
    memory_cap_gb: Annotated[
        float | None, _amount("GB", "Stop the predictor above this. By default, 1.5 times the rules' limit.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard an earlier run in --out.")] = False,
    rejudge: Annotated[
        bool, typer.Option("--rejudge", help="Judge the answers stored in --out, and run nothing.")
    ] = False,
    rules: RulesFile = None,
    skip: Skip = None,
    as_json: AsJson = False,
) -> None:
    """Rerun a team's inference.py, measure it, and give a verdict: pass, fail or review."""
    import msgspec

    from mumu.reproduce.running import PAGE_FILE, Options, reproduce_submission
    from mumu_scoring.reference.stored import load_reference
    from mumu_scoring.rules import load_rules

    options = Options(
        reference=load_reference(reference) if reference else None,
        test_reference=load_reference(test_reference) if test_reference else None,
        rules=load_rules(rules) if rules else None,
        skip=skipped_metrics(skip),
        python=python,
        sandbox=not no_sandbox,
        predictor=predictor,
        sample=sample,
        seed=seed,
        probes=probes,
        deadline=deadline,
        image_timeout=image_timeout,
        load_timeout=load_timeout,
        memory_cap_gb=memory_cap_gb,
        restart=restart,
        rejudge=rejudge,
    )
    try:
        with show_progress() as progress:
            verdict = reproduce_submission(submission, images, out, options, progress)
    except KeyboardInterrupt:
        note("Stopped. The same command resumes here.")
        raise
    if as_json:
        say_json(msgspec.to_builtins(verdict))
    else:
        _say_verdict(verdict)
    note(f"The page for the jury is {out / PAGE_FILE}.")
    if verdict.verdict == "fail":
        raise typer.Exit(1)


def _number(value: float | None) -> str:
    return "not known" if value is None else f"{value:.6g}"


def _say_figures(measured: "Figures", declared: Any, measurements: "Measurements") -> None:
    columns = {"Declared": declared} if declared else {}
    columns[f"Measured on {measurements.device}"] = measured
    rows = ([name, *(_number(getattr(column, name)) for column in columns.values())] for name in _FIGURES)
    say_table(["", *columns], rows)
    model = measurements.model
    if model is not None and measured.parameters_m is not None:
        side = math.isqrt(model.predict_pixels)
        say(
            f"A whole predict() call: {model.predict_macs / 1e9:.4g} GFLOPs, on about {side} x {side} pixels."
        )
    if measurements.latency_median_s is not None:
        median, slow = measurements.latency_median_s, measurements.latency_p95_s
        say(f"An image takes {median:.3g} s (median), and {slow:.3g} s at the 95th percentile.")


def _say_reasons(reasons: Iterable["Reason"]) -> None:
    for reason in reasons:
        say(f"- {reason.code} ({reason.level}): {textwrap.indent(reason.message, '    ').lstrip()}")


def _say_verdict(verdict: "Verdict") -> None:
    if verdict.measurements and verdict.run and verdict.run.answered_images:
        _say_figures(verdict.measured, verdict.declared, verdict.measurements)
    if (same := verdict.agreement) and same.compared:
        say(
            f"The rerun agrees on {same.whole:,} of {same.compared:,} images "
            f"(tags {same.tags:,}, boxes {same.boxes:,}, captions {same.captions:,})."
        )
    for name, change in verdict.scores.items():
        say(f"{name}: {change.submitted:.4f} as submitted, {change.rerun:.4f} in the rerun.")
    for name, score in verdict.audit.scores.items() if verdict.audit else ():
        test = f", {score.test} on the test set. Noise explains a drop of {score.allowed_drop}"
        say(f"{name}: {score.audit} on these images{test * (score.test is not None)}.")
    for remark in verdict.notes:
        say(f"Note: {remark}")
    say(f"\nVerdict: {verdict.verdict}")
    _say_reasons(verdict.reasons)


def register(app: typer.Typer) -> None:
    app.command()(profile)
    app.command()(reproduce)
