"""mumu demo."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mumu.console import say

_HEADING = "The rules of `mumu demo`, which writes this file anew."


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the demo's files go.")] = Path(
        "outputs/demo"
    ),
    steps: Annotated[int | None, typer.Option(min=1, help="Train for this many steps instead.")] = None,
) -> None:
    """Train, pack, score and bundle on generated data, showing each command."""
    from mumu_scoring.common.outputs import SharedFolderKind, claim_output, head_has

    def is_demo(folder: Path) -> bool:
        # The first release wrote no heading, but its reference tells of the generated images.
        reference = folder / "references/validation/reference.json"
        return head_has(folder / "rules.yaml", _HEADING) or head_has(reference, '"generated": true')

    members = "rules.yaml", "references", "submission.zip", "scores", "bundle.zip"
    with claim_output(out, SharedFolderKind("demo", is_demo, members)):
        _run_demo(out, steps)


def _run_demo(out: Path, steps: int | None) -> None:
    import yaml

    from mumu.demo import demo_rules
    from mumu_baseline.checkpoint import latest_run
    from mumu_baseline.config import TINY_CONFIG
    from mumu_data import ensure_demo
    from mumu_scoring.common.atomic import write_text
    from mumu_scoring.rules import rules_with

    say("Getting Java, SPICE and CLIP ready. The first time, this downloads about 1 GB.")
    changes, instead = demo_rules()
    rules, references, submission = out / "rules.yaml", out / "references", out / "submission.zip"
    write_text(rules, "".join(f"# {line}\n" for line in (_HEADING, *instead)) + yaml.safe_dump(changes))
    say("\n".join(instead))
    challenge = ensure_demo()
    validation, reference = challenge.folder / "validation", references / "validation"
    skip = ",".join(rules_with(changes).unweighted_metrics)
    length = ("--set", f"train.steps={steps}") if steps else ()
    _step("train", "--config", TINY_CONFIG, "--data", challenge.folder / "train", *length)
    _step("pack", "--run", latest_run().folder, "--images", validation, "--out", submission, "--zip")
    _step("prepare", validation, "--rules", rules, "--out", reference, *(("--skip", skip) if skip else ()))
    _step("score", submission, "--reference", reference, "--images", validation, "--out", out / "scores")
    _step("bundle", "--rules", rules, "--references", references, "--out", out / "bundle.zip")
    say("\n".join([f"\nThe demo is done. Its images are generated, and its files are in {out}.", *instead]))


def _step(*arguments: object) -> None:
    from mumu.cli import run

    words = list(map(str, arguments))
    say(f"\n$ mumu {shlex.join(words)}")
    run(words)
