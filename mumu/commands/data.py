"""`mumu data`: import source data sets, cut a challenge, generate the demo set, and look at a split."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mumu.commands import data_import
from mumu.commands.data_import import say_problems
from mumu.commands.options import RulesFile
from mumu.console import say, say_table, show_progress

_CHANGES_SHOWN = 50
_Size = Annotated[int | None, typer.Option(min=0, help="Photos in this split.", show_default=False)]
_Reserved = Annotated[list[Path] | None, typer.Option(help="A source whose images all go to this split.")]


def split(
    sources: Annotated[list[Path] | None, typer.Argument(help="Imported splits to draw on.")] = None,
    recipe: Annotated[Path | None, typer.Option(help="A YAML recipe. Options replace its values.")] = None,
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("outputs/challenge"),
    key: Annotated[
        Path | None, typer.Option(help="The secret key, made if missing. Default: OUT.key")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Default: 0")] = None,
    scale: Annotated[
        float | None, typer.Option(help="Multiplies the sizes 20,000, 20,000 and 30,000.")
    ] = None,
    train: _Size = None,
    validation: _Size = None,
    public_test: _Size = None,
    private_test: _Size = None,
    audit: Annotated[
        int | None,
        typer.Option(min=0, help="Photos that nobody gets. Default: half the private test's, up to 3,000."),
    ] = None,
    novel: Annotated[float | None, typer.Option(help="The share of novel categories. Default: 0.2")] = None,
    degraded: Annotated[
        float | None, typer.Option(help="Degraded copies to add, as a share of the photos.")
    ] = None,
    train_from: _Reserved = None,
    validation_from: _Reserved = None,
    public_test_from: _Reserved = None,
    private_test_from: _Reserved = None,
    rules: RulesFile = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the challenge in OUT.")] = False,
) -> None:
    """Cut train, validation, public test and private test from imported splits."""
    from mumu_data.challenge import AUDIT, ORGANIZER_FOLDER
    from mumu_data.splitting.cut import cut_challenge
    from mumu_data.splitting.organizer_files import CARD_FILE, PROBLEMS, REPORT_FILE
    from mumu_data.splitting.recipe import load_recipe
    from mumu_scoring.rules import NAMESPACES, load_rules

    uses = {
        "any": sources,
        "train": train_from,
        "validation": validation_from,
        "public_test": public_test_from,
        "private_test": private_test_from,
    }
    flags = _given(seed=seed, scale=scale, degraded=degraded) | {
        "sources": [{"path": str(path), "use": use} for use, paths in uses.items() for path in paths or ()],
        "sizes": _given(
            train=train,
            validation=validation,
            public_test=public_test,
            private_test=private_test,
            audit=audit,
        ),
        "novel": _given(share=novel),
    }
    plan = load_recipe(recipe, flags)
    with show_progress() as progress:
        summary = cut_challenge(
            plan,
            out,
            key or Path(f"{out.resolve()}.key"),
            load_rules(rules),
            overwrite=overwrite,
            inputs=[recipe, rules],
            progress=progress,
        )
    tasks = (*NAMESPACES, "detection", "captioning")
    say_table(
        ("Split", "Images", *tasks, "Novel categories"),
        [
            (
                name,
                *(
                    f"{n:,}"
                    for n in (counts.images, *(counts.by_task[task] for task in tasks), summary.novel[name])
                ),
            )
            for name, counts in summary.counts.items()
        ],
    )
    say(f"Merged {summary.merged_images:,} duplicates, and kept {summary.lookalikes:,} lookalikes together.")
    secret = out / ORGANIZER_FOLDER
    if summary.caption_mentions:
        fate = "Dropped" if plan.novel.captions == "drop" else "Kept, as the recipe asks,"
        say(f"{fate} {summary.caption_mentions:,} public captions that name a hidden category.")
    say_problems(summary.problems, PROBLEMS.path(out))
    say(f"Wrote {out}. Participants may have train, validation, {CARD_FILE} and the tests' images.")
    withheld = f", all of {out / AUDIT}" * (AUDIT in summary.counts)
    say(f"The tests' labels{withheld} and {secret} are secret. Read {secret / REPORT_FILE} next.")


def correct(
    challenge: Annotated[Path, typer.Argument(help="What `mumu data split` wrote.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the changes, and write nothing.")] = False,
    allow_removal: Annotated[
        bool, typer.Option("--allow-removal", help="Let most of a task's labels, or a whole category, go.")
    ] = False,
    rules: RulesFile = None,
) -> None:
    """Take over labels that you corrected in the sources. Images, splits and categories stay as they are."""
    from mumu_data import load_challenge
    from mumu_data.splitting.correcting import correct_labels
    from mumu_data.splitting.organizer_files import CORRECTIONS
    from mumu_scoring.rules import load_rules

    with show_progress() as progress:
        changes = correct_labels(
            load_challenge(challenge),
            load_rules(rules),
            dry_run=dry_run,
            allow_removal=allow_removal,
            progress=progress,
        )
    if not changes:
        say("The sources give the labels that the challenge has. Nothing was changed.")
        return
    say_table(
        ("Split", "Image", "Field", "Removed", "Added"), changes if dry_run else changes[:_CHANGES_SHOWN]
    )
    splits = ", ".join(dict.fromkeys(change.split for change in changes))
    images = f"the labels of {len({change[:2] for change in changes}):,} image(s) in {splits}"
    if dry_run:
        say(f"This would change {images}. Nothing was written.")
    else:
        say(f"Changed {images}. {CORRECTIONS.path(challenge)} lists every change.")
        say("Run `mumu prepare` or `mumu bundle` again as before: it computes only what changed.")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def demo(
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("outputs/demo-data"),
    seed: Annotated[int, typer.Option(min=0)] = 0,
    train_images: Annotated[int | None, typer.Option(min=1, help="Images in train.")] = None,
    eval_images: Annotated[int | None, typer.Option(min=1, help="Images in each other split.")] = None,
) -> None:
    """Generate the demo set: a small challenge of drawn scenes."""
    from mumu_data.demo import make_demo

    with show_progress() as progress:
        sizes = _given(train_images=train_images, eval_images=eval_images)
        images = make_demo(out, seed=seed, progress=progress, **sizes).info.images
    say(f"Wrote the generated demo set to {out}: {', '.join(f'{name} {n:,}' for name, n in images.items())}.")


def show(
    split: Annotated[Path, typer.Argument(help="A split's folder.")],
    out: Annotated[Path | None, typer.Option(help="The page to write. Default: outputs/SPLIT.html")] = None,
    samples: Annotated[int, typer.Option(min=1, max=1000, help="Images to show.")] = 24,
    label: Annotated[str | None, typer.Option(help="Show only images with this tag or category.")] = None,
    seed: Annotated[int, typer.Option(help="Picks other images.")] = 0,
    reveal: Annotated[
        bool, typer.Option("--reveal", help="Show the labels of a secret split, not only totals.")
    ] = False,
    rules: RulesFile = None,
) -> None:
    """Make a page of label counts, and of sample images with their boxes, tags and captions."""
    from mumu_data.show import write_page
    from mumu_scoring.rules import load_rules
    from mumu_scoring.split import load_split

    out = out or Path("outputs", f"{split.resolve().name}.html")
    with show_progress() as progress:
        write_page(
            load_split(split),
            out,
            load_rules(rules),
            samples=samples,
            seed=seed,
            label=label,
            reveal=reveal,
            progress=progress,
        )
    say(f"Wrote {out}. Open it in a browser.")


def mappings(
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("outputs/mappings"),
) -> None:
    """Export the model-labelled mappings from source labels to tags and categories, to read or edit."""
    from mumu_data.importers.mappings import export_mappings

    say(f"Wrote {', '.join(export_mappings(out))} to {out}. Give an edited file to an import as --mapping.")


def register(app: typer.Typer) -> None:
    data = typer.Typer(no_args_is_help=True, help="Import data sets, cut a challenge and look at a split.")
    data.add_typer(data_import.build_app(), name="import")
    for command in (split, correct, show, demo, mappings):
        data.command()(command)
    app.add_typer(data, name="data")
