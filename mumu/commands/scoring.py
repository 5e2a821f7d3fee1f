"""mumu validate, mumu prepare and mumu score."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from mumu.commands.options import AsJson, ReferenceFolder, RulesFile, Skip, Submission, skipped_metrics
from mumu.console import note, say, say_json, show_progress
from mumu_scoring.common.errors import MumuError, SubmissionError
from mumu_scoring.rules import Rules, load_rules


def register(app: typer.Typer) -> None:
    for command in (validate, prepare, score):
        app.command()(command)


def validate(
    submission: Submission,
    reference: Annotated[
        Path | None, typer.Option(metavar="REF", help="Take ids and rules from a reference.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take the ids from the test images.")
    ] = None,
    rules: RulesFile = None,
    fix: Annotated[bool, typer.Option("--fix", help="Write a fixed copy to --out, and check that.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The fixed copy: a .zip or a .json.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a submission against every rule. Needs no torch or Java."""
    from mumu_scoring.submission.autofix import fix_submission
    from mumu_scoring.submission.validation import validate_submission

    if fix != (out is not None):
        raise MumuError("--fix and --out FILE go together, so that the original stays as it is.")
    image_ids, chosen_rules = _expectations(reference, images, rules)
    changes: list[str] = []
    if out is not None:
        try:
            changes = fix_submission(submission, out, chosen_rules, image_ids, [rules])
            submission = out
        except SubmissionError:
            note(f"--fix cannot repair these faults, so it did not write {out}.")
    validation = validate_submission(submission, image_ids=image_ids, rules=chosen_rules, check_name=True)
    if as_json:
        faults, warnings = (
            [asdict(finding) for finding in group] for group in (validation.faults, validation.warnings)
        )
        say_json({"valid": validation.ok, "faults": faults, "warnings": warnings, "changes": changes})
    else:
        if submission == out:
            say("\n".join([*changes, f"Wrote {out} with {len(changes):,} changes.\n"]))
        say(validation.report())
        if image_ids is None and validation.ok:
            note("The ids were not compared with the test images. Add --images DIR for that.")
    if not validation.ok:
        raise typer.Exit(SubmissionError.exit_status)


def _expectations(
    reference: Path | None, images: Path | None, rules: Path | None
) -> tuple[list[str] | None, Rules]:
    from mumu_scoring.common.images import find_images
    from mumu_scoring.reference.stored import load_reference

    if reference is None:
        return (list(find_images(images)) if images else None), load_rules(rules)
    if images or rules:
        raise MumuError(
            "A reference brings its own ids and rules. Leave out --images and --rules, or --reference."
        )
    loaded = load_reference(reference)
    return loaded.image_ids, loaded.rules


def prepare(
    split: Annotated[Path, typer.Argument(help="A folder with categories.json and annotations.jsonl.")],
    out: Annotated[Path, typer.Option(metavar="REF", help="Where the reference goes.")],
    rules: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="YAML with the rules that you change. Default: those of --out."),
    ] = None,
    hidden: Annotated[
        bool, typer.Option("--hidden", help="Report only totals, as for a test split.")
    ] = False,
    skip: Skip = None,
) -> None:
    """Make a reference from a split. A stopped run resumes."""
    from mumu_scoring.reference.preparing import prepare_reference

    with show_progress() as progress:
        reference = prepare_reference(
            split,
            out,
            rules=load_rules(rules) if rules else None,
            hidden=hidden,
            skip=skipped_metrics(skip),
            progress=progress,
        )
    say(f"The {'hidden ' * reference.hidden}reference for {len(reference.image_ids):,} images is in {out}.")
    for text in reference.notes:
        note(text)
    if reference.gaps:
        note(f"It cannot give a final score: {'; '.join(reference.gaps)}.")


def score(
    submission: Submission,
    reference: ReferenceFolder,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the scores and the report go.")],
    skip: Skip = None,
    engine: Annotated[
        Literal["fast", "reference"],
        typer.Option(help="`reference` recomputes through pycocotools, pycocoevalcap and scikit-learn."),
    ] = "fast",
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw the best and worst images.")
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Give up after this long.")
    ] = None,
) -> None:
    """Validate and score a submission."""
    from mumu_scoring.job import run_scoring
    from mumu_scoring.report.files import PAGE_FILE, summary

    with show_progress() as progress:
        result = run_scoring(
            submission,
            reference,
            out,
            skip=skipped_metrics(skip),
            engine=engine,
            image_folder=images,
            file_names=_file_names(images) if images else None,
            model=str(submission),
            time_limit_s=time_limit,
            progress=progress,
        )
    say(summary(result))
    say(f"The report is {out / PAGE_FILE}.")


def _file_names(images: Path) -> dict[str, str]:
    """What the user called the images of a split, by id."""
    from mumu_data.splitting.organizer_files import file_names
    from mumu_scoring.split import ANNOTATIONS_FILE, load_split

    if not (images / ANNOTATIONS_FILE).is_file():
        return {}
    split = load_split(images)
    return {record.image_id: record.image.removeprefix("images/") for record in split.records()} | file_names(
        split
    )
