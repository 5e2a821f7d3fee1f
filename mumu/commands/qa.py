"""`mumu qa`: the auxiliary QA tracks."""

import json
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from mumu.commands.options import AsJson
from mumu.commands.qa_tables import one_or_several, show_overview, show_results
from mumu.console import note, say, show_progress
from mumu_scoring.common.errors import MumuError, require

if TYPE_CHECKING:
    from mumu_tracks import Model

_INTERRUPTED = 130

TrackName = Annotated[str, typer.Argument(metavar="TRACK", help="mmmu-pro, cmmu or mmlu-pro.")]
Samples = Annotated[bool, typer.Option("--samples", help="Use the few sample questions that ship with MUMU.")]
Revision = Annotated[str | None, typer.Option(help="The data set's revision on its hub.")]
Setting = Annotated[str | None, typer.Option(help="MMMU-Pro: standard10 (default), standard4 or vision.")]
Mode = Annotated[str | None, typer.Option(help="MMMU-Pro: direct (default) or cot.")]
Split = Annotated[str | None, typer.Option(help="MMLU-Pro: test (default) or validation.")]
Extraction = Annotated[
    Literal["official", "strict"],
    typer.Option(help="Both totals are shown. This one gives the breakdowns and the marks."),
]
ApiKey = Annotated[
    str | None, typer.Option(help="Default: MUMU_API_KEY, or OPENAI_API_KEY for api.openai.com.")
]
ExtraBody = Annotated[str | None, typer.Option(help="More request fields, as a JSON object.")]
DropParams = Annotated[
    list[str] | None, typer.Option(help="Request fields to leave out, such as temperature,stop.")
]
RenameParams = Annotated[list[str] | None, typer.Option(help="Such as max_tokens=max_completion_tokens.")]
Workers = Annotated[int, typer.Option("--workers", "--eval-batch-size", help="Requests under way at once.")]


def register(app: typer.Typer) -> None:
    qa = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    for command in (run, score, report):
        qa.command()(command)
    app.add_typer(qa, name="qa", help="Ask and grade the auxiliary QA tracks: MMMU-Pro, CMMU and MMLU-Pro.")


def run(
    track: TrackName,
    model: Annotated[
        str | None,
        typer.Option(help="A transformers model (id or folder), or with --api-url the served name."),
    ] = None,
    api_url: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1.")
    ] = None,
    api_key: ApiKey = None,
    baseline_run: Annotated[
        Path | None, typer.Option("--run", help="A run or a package of the baseline.")
    ] = None,
    before: Annotated[
        bool, typer.Option("--before", help="With --run: its model before fine-tuning.")
    ] = False,
    data: Annotated[
        str | None,
        typer.Option(
            help="A Parquet or JSON Lines file or folder, hf:NAME or modelscope:NAME. Default: the hub."
        ),
    ] = None,
    samples: Samples = False,
    revision: Revision = None,
    split: Split = None,
    setting: Setting = None,
    mode: Mode = None,
    shift_check: Annotated[
        bool, typer.Option("--shift-check", help="CMMU: ask single choices under every rotation.")
    ] = False,
    protocol: Annotated[str | None, typer.Option(help="MMLU-Pro: tool (default) or cot (five-shot).")] = None,
    no_tools: Annotated[
        bool, typer.Option("--no-tools", help="MMLU-Pro: offer no tool and ask for the bare letter.")
    ] = False,
    subsets: Annotated[
        list[str] | None,
        typer.Option("--subsets", "--subset", "--subset-list", help="Subjects to ask, such as math,physics."),
    ] = None,
    limit: Annotated[float | None, typer.Option(help="Questions for each subject. Below 1, a share.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Default: 2048 with reasoning, else 256.")] = None,
    temperature: Annotated[float, typer.Option(help="0 decodes greedily.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="The seed for sampling.")] = None,
    workers: Workers = 8,
    retries: Annotated[int, typer.Option(help="Further tries for a request that fails.")] = 8,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a reply.")] = 600.0,
    extra_body: ExtraBody = None,
    drop_param: DropParams = None,
    rename_param: RenameParams = None,
    server_moved: Annotated[
        bool, typer.Option("--server-moved", help="Resume although --api-url has changed.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="For a transformers model. Default: cuda, if any.")
    ] = None,
    processor_args: Annotated[
        str | None, typer.Option(help="Options for a transformers model's processor, as a JSON object.")
    ] = None,
    extraction: Extraction = "official",
    out: Annotated[Path | None, typer.Option(help="The run's folder. Default: under outputs/qa.")] = None,
    as_json: AsJson = False,
) -> None:
    """Ask a model a track's questions. The same command resumes a run and retries its failed requests."""
    import mumu_tracks as tracks
    from mumu_tracks.benchmarks.catalog import track_named

    variant = tracks.Variant(
        setting=setting,
        mode=mode,
        protocol=protocol,
        split=split,
        shift_check=shift_check or None,
        tools=False if no_tools else None,
    )
    track_named(track).checked(variant)  # Before a model takes its time to load.
    source = _data_source(data, samples)
    for_endpoints = {
        "api_key": api_key,
        "extra_body": extra_body,
        "drop_param": drop_param,
        "rename_param": rename_param,
    }
    asked: Model
    if baseline_run and not model:
        _refuse("--run", api_url=api_url, device=device, processor_args=processor_args, **for_endpoints)
        asked = _baseline_model(baseline_run, before)
    elif not model or baseline_run:
        raise MumuError("Name one model: --model NAME, --model NAME --api-url URL, or --run FOLDER.")
    elif api_url is not None:
        _refuse("--api-url", before=before, device=device, processor_args=processor_args)
        asked = tracks.EndpointModel(
            model,
            api_url,
            api_key=api_key,
            workers=workers,
            retries=retries,
            timeout_s=timeout,
            **request_edits(extra_body, drop_param, rename_param),
        )
    else:
        _refuse("a transformers model (there is no --api-url)", before=before, **for_endpoints)
        options = _json_object(processor_args, "--processor-args")
        asked = tracks.TransformersModel(model, device=device, processor_args=options)

    with _stopping_gently(), show_progress() as progress:
        result = tracks.run_track(
            track,
            asked,
            data=source,
            revision=revision,
            variant=variant,
            generation=tracks.Generation(max_tokens=max_tokens, temperature=temperature, seed=seed),
            subsets=_names(subsets),
            limit=limit,
            out=out,
            server_moved=server_moved,
            extraction=extraction,
            progress=progress,
        )
    show_results([result], as_json)
    if result.errors:
        raise MumuError(
            f"{result.errors:,} of {result.total:,} questions got no reply. "
            f"Their `response` in {result.source} says why. Run the same command to retry them."
        )


def score(
    track: TrackName,
    answers: Annotated[Path, typer.Argument(metavar="FILE", help="A run, a result file, a folder or a ZIP.")],
    data: Annotated[
        str | None, typer.Option(help="Take the right answers from this data, not from the file's records.")
    ] = None,
    samples: Samples = False,
    revision: Revision = None,
    split: Split = None,
    extraction: Extraction = "official",
    setting: Annotated[
        str | None, typer.Option(help="MMMU-Pro's setting, if the name does not tell.")
    ] = None,
    mode: Annotated[str | None, typer.Option(help="MMMU-Pro's mode, if the name does not tell.")] = None,
    protocol: Annotated[
        str | None, typer.Option(help="MMLU-Pro's protocol, if the file does not tell.")
    ] = None,
    guess_seed: Annotated[
        int | None, typer.Option(help="Guess for unparsed replies, with this seed.")
    ] = None,
    judge_model: Annotated[str | None, typer.Option(help="CMMU: a model that grades the blanks.")] = None,
    judge_api_url: Annotated[str | None, typer.Option(help="The judge's OpenAI-compatible endpoint.")] = None,
    judge_api_key: ApiKey = None,
    judge_extra_body: ExtraBody = None,
    judge_drop_param: DropParams = None,
    judge_rename_param: RenameParams = None,
    workers: Workers = 8,
    out: Annotated[
        Path | None, typer.Option(help="Save the result, with each question's mark, as JSON.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Grade stored answers, ours or a benchmark's published ones. The input is only read."""
    import msgspec

    import mumu_tracks as tracks
    from mumu_scoring.common.atomic import write_json
    from mumu_scoring.common.outputs import claim_output
    from mumu_tracks.grading.results import SAVED_RESULT

    if bool(judge_model) != bool(judge_api_url):
        raise MumuError("A judge needs both --judge-model and --judge-api-url.")
    judge = None
    if judge_model and judge_api_url:
        edits = request_edits(judge_extra_body, judge_drop_param, judge_rename_param, "--judge-")
        judge = tracks.EndpointModel(
            judge_model, judge_api_url, api_key=judge_api_key, workers=workers, **edits
        )
    elif judge_extra_body or judge_drop_param or judge_rename_param:
        raise MumuError("The judge's request fields need --judge-model and --judge-api-url.")
    _check_suffix(out, ".json")
    with (
        claim_output(out, SAVED_RESULT, [answers, data]) if out else nullcontext(),
        show_progress() as progress,
    ):
        results = tracks.score_all(
            track,
            answers,
            data=_data_source(data, samples),
            revision=revision,
            variant=tracks.Variant(setting=setting, mode=mode, protocol=protocol, split=split),
            guess_seed=guess_seed,
            judge=judge,
            extraction=extraction,
            progress=progress,
        )
        if out:
            write_json(out, one_or_several(msgspec.to_builtins(results)))
    show_results(results, as_json)


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Runs, result files, saved results or folders of them."),
    ],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("outputs/qa-report.html"),
) -> None:
    """Put runs side by side on a page."""
    from mumu_scoring.common.outputs import check_output
    from mumu_tracks import load_results, write_report
    from mumu_tracks.grading.report import REPORT

    _check_suffix(out, ".html")
    check_output(out, REPORT, runs)
    results = [result for path in runs for result in load_results(path)]
    write_report(results, out)
    show_overview(results)
    say(f"\nWrote {out}")


def _baseline_model(path: Path, before: bool) -> "Model":
    import mumu_baseline
    from mumu_tracks import AnswererModel, ModelInfo
    from mumu_tracks.models.local import weights_digest

    checkpoint = require("mumu_baseline.checkpoint", "baseline").open_checkpoint(path)
    # QA runs that were started on a run of format 1 name its weights by this digest.
    is_format_1 = checkpoint.run and checkpoint.run.info.format_version == 1
    weights = weights_digest(path) if is_format_1 else checkpoint.fingerprint
    details = {"base_model": checkpoint.settings.base_model, "fine_tuned": not before, "weights": weights}
    info = ModelInfo(f"{path.resolve().name}-{'before' if before else 'after'}", "baseline", details)
    return AnswererModel(info, lambda: mumu_baseline.load_answerer(path, adapted=not before))


@contextmanager
def _stopping_gently() -> Iterator[None]:
    """A scheduler's SIGTERM waits for the requests under way, as Ctrl-C does."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        note("Stopped. The answers so far are kept, and the same command resumes.")
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _names(given: list[str] | None) -> list[str]:
    """From repeated flags, a list with commas, or evalscope's JSON list."""
    pieces = re.split(r"""[,\[\]"']""", ",".join(given or ()))
    return [piece.strip() for piece in pieces if piece.strip()]


def request_edits(
    extra_body: str | None, drop: list[str] | None, rename: list[str] | None, prefix: str = "--"
) -> dict[str, Any]:
    pairs = [[name.strip() for name in pair.split("=")] for pair in _names(rename)]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise MumuError(f"{prefix}rename-param takes OLD=NEW, such as max_tokens=max_completion_tokens.")
    body = _json_object(extra_body, f"{prefix}extra-body")
    return {"extra_body": body, "drop_params": _names(drop), "rename_params": dict(pairs)}


def _refuse(backend: str, **options: object) -> None:
    for name in (name for name, value in options.items() if value):
        raise MumuError(f"--{name.replace('_', '-')} does not apply to {backend}.")


def _data_source(data: str | None, samples: bool) -> str | Path | None:
    from mumu_tracks import SAMPLES

    if samples and data:
        raise MumuError("Give --samples or --data, not both.")
    return SAMPLES if samples else data


def _json_object(text: str | None, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise MumuError(f"""{flag} must be a JSON object, such as '{{"name": false}}'.""")
    return value


def _check_suffix(out: Path | None, suffix: str) -> None:
    if out and out.suffix.lower() != suffix:
        raise MumuError(f"--out must name a {suffix} file.")
