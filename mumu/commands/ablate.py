"""`mumu ablate`."""

from pathlib import Path
from typing import Annotated

import typer

from mumu.commands.baseline import Changes, ConfigName, Device, ModelName, start
from mumu.commands.options import RulesFile, Skip, skipped_metrics
from mumu.console import say, show_progress
from mumu_scoring.common.errors import MumuError


def ablate(
    images: Annotated[Path | None, typer.Option(help="The images of a data set in COCO's format.")] = None,
    instances: Annotated[Path | None, typer.Option(help="Its JSON file of boxes.")] = None,
    captions: Annotated[Path | None, typer.Option(help="Its JSON file of captions.")] = None,
    challenge: Annotated[Path | None, typer.Option(help="A challenge to use instead of COCO files.")] = None,
    config: ConfigName = None,
    model: ModelName = None,
    out: Annotated[Path, typer.Option(help="The folder to work in.")] = Path("outputs/ablation"),
    mechanisms: Annotated[str, typer.Option(help="all, none, or names such as flip,int8.")] = "all",
    changes: Changes = None,
    rules: RulesFile = None,
    skip: Skip = None,
    device: Device = None,
) -> None:
    """Train, pack and score on held-out images, and measure what each mechanism adds."""
    from mumu.ablation.mechanisms import choose_mechanisms
    from mumu_baseline.config import DEFAULT_CONFIG, load_config, parse_changes
    from mumu_data import load_challenge
    from mumu_scoring.common.outputs import claim_output
    from mumu_scoring.reference.stored import checked_skip
    from mumu_scoring.rules import load_rules

    if (images is None) == (challenge is None) or (challenge and (instances or captions)):
        raise MumuError("Name the data: either --images with --instances and --captions, or --challenge.")
    chosen = load_config(config or DEFAULT_CONFIG, model=model, changes=parse_changes(changes or ()))
    wanted, chosen_rules = choose_mechanisms(chosen, mechanisms), load_rules(rules)
    skipped = checked_skip(skipped_metrics(skip))
    if start(device).distributed_state().num_processes > 1:
        raise MumuError("`mumu ablate` runs in one process. Start it without a launcher.")
    from mumu.ablation.data import CocoFolder, make_challenge
    from mumu.ablation.report import RESULTS_FILE, write_findings
    from mumu.ablation.study import MARK_FILE, STUDY, Study

    with (
        show_progress() as progress,
        claim_output(out, STUDY, [images, instances, captions, challenge, rules]),
    ):
        (out / MARK_FILE).touch()
        if images is not None:
            data = make_challenge(CocoFolder(images, instances, captions), out, chosen_rules, progress)
        elif challenge is not None:
            data = load_challenge(challenge)
        findings = Study(chosen, data, chosen_rules, skipped, out, progress).run(wanted)
        say(write_findings(findings, out))
    say(f"Wrote {out / RESULTS_FILE}, and the submission with its scores beside it.")


def register(app: typer.Typer) -> None:
    app.command()(ablate)
