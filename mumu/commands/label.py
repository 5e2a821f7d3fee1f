"""`mumu label`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mumu.commands.baseline import Categories, Device, Only, listed_categories, start
from mumu.commands.options import RulesFile
from mumu.commands.qa import ApiKey, DropParams, ExtraBody, RenameParams, Workers, request_edits
from mumu.commands.reproduce import NoSandbox
from mumu.console import note, say, show_progress
from mumu_scoring.common.errors import MumuError

_DEFAULT = "default"
_TEACHER_FLAGS = ("--boxes", "--tags", "--captions")


class _OptionalTeachers(TyperCommand):
    """Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        completed = [
            f"{argument}={_DEFAULT}" if argument in _TEACHER_FLAGS and following.startswith("-") else argument
            for argument, following in zip(args, [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(ctx, completed)


def _teacher(default: str) -> Any:
    return typer.Option(
        metavar="[MODEL]", help=f"A model of the hub, a run or a submission. Default: {default}."
    )


def label(
    split: Annotated[Path, typer.Argument(help="What `mumu data import` wrote, with labels or without.")],
    out: Annotated[Path, typer.Option(help="The split to write.")],
    boxes: Annotated[str | None, _teacher("OWL-ViT")] = None,
    tags: Annotated[str | None, _teacher("SigLIP")] = None,
    captions: Annotated[str | None, _teacher("SmolVLM-256M")] = None,
    categories: Categories = None,
    only: Only = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="The least confidence of a box.")] = 0.1,
    for_scoring: Annotated[
        bool, typer.Option("--for-scoring", help="Let validation and scoring take the model labels as true.")
    ] = False,
    api_url: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible endpoint that serves the model of --captions.")
    ] = None,
    api_key: ApiKey = None,
    workers: Workers = 8,
    max_tokens: Annotated[int, typer.Option(min=1, help="For the endpoint's reply.")] = 256,
    extra_body: ExtraBody = None,
    drop_param: DropParams = None,
    rename_param: RenameParams = None,
    no_sandbox: NoSandbox = False,
    device: Device = None,
    rules: RulesFile = None,
) -> None:
    """Let models add the boxes, tags and captions that a split lacks. With no teacher named, all three do."""
    from mumu_scoring.rules import load_rules

    if api_url is not None and captions in (None, _DEFAULT):
        raise MumuError("--api-url needs the served model's name: --captions NAME.")
    if api_url is None and (api_key or extra_body or drop_param or rename_param):
        raise MumuError("--api-key, --extra-body, --drop-param and --rename-param need --api-url.")
    chosen_rules, listed = load_rules(rules), listed_categories(categories, only)
    processes = start(device)
    from mumu_baseline.labelling import labelling

    named = zip((boxes, tags, captions), labelling.DEFAULT_TEACHERS.values(), strict=True)
    teachers: list[Any] = [default if name == _DEFAULT else name for name, default in named]
    if api_url is not None:
        from mumu.endpoint_teacher import EndpointTeacher
        from mumu_tracks import EndpointModel

        edits = request_edits(extra_body, drop_param, rename_param)
        endpoint = EndpointModel(teachers[2], api_url, api_key=api_key, workers=workers, **edits)
        teachers[2] = EndpointTeacher(endpoint, max_tokens, chosen_rules)
    is_main = processes.distributed_state().is_main_process
    try:
        with show_progress() as progress:
            labelled = labelling.label(
                split,
                out,
                **dict(zip(("boxes", "tags", "captions"), teachers, strict=True)),
                categories=listed,
                only=bool(only),
                min_score=min_score,
                for_scoring=for_scoring,
                rules=chosen_rules,
                sandbox=not no_sandbox,
                progress=progress,
            )
    except KeyboardInterrupt:
        note("Stopped. The labels so far are kept, and the same command resumes.")
        raise
    if is_main:
        say(f"{labelling.describe(labelled)}\nWrote {out}. Look at it: mumu data show {out}")
        if labelled.unanswered:
            note(f"Warning: a teacher failed on {labelled.unanswered:,} photo(s). Run this again to retry.")


def register(app: typer.Typer) -> None:
    app.command(cls=_OptionalTeachers)(label)
