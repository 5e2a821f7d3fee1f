"""`mumu doctor`."""

from typing import Annotated

import typer

from mumu.commands.baseline import ConfigName, ModelName
from mumu.commands.options import RulesFile
from mumu.console import say, say_table
from mumu_scoring.common.errors import MumuError, require


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    config: ConfigName = None,
    model: ModelName = None,
    rules: RulesFile = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Also train and predict on the CPU and the GPU, and compare them.")
    ] = False,
) -> None:
    """Say what works on this machine, and how to fix the rest. Nothing is downloaded."""
    from mumu.doctor.checks import examine
    from mumu_baseline.config import DEFAULT_CONFIG, Config, load_config
    from mumu_scoring.rules import load_rules

    def chosen_config() -> Config:
        require("mumu_baseline.building", "baseline")
        return load_config(config or DEFAULT_CONFIG, model=model)

    if config or model:
        chosen_config()  # A wrong name is a wrong call, and no finding.
    for finding in examine(load_rules(rules), chosen_config):
        verdict = "ready" if finding.works else f"NOT READY, needed for {finding.needed_for}"
        say(
            f"{finding.subject}: {verdict}"
            + (f" ({finding.text})" if finding.works else f".\n  {finding.text}")
        )
    if gpu:
        _compare_devices()


def _compare_devices() -> None:
    from mumu.doctor.checks import usable_gpu

    try:
        name = usable_gpu()
    except MumuError as error:
        raise MumuError(f"--gpu has nothing to compare the CPU with. {error}") from error
    say(f"\nComparing the CPU with {name}, by training a tiny model as the default config does.")
    comparing = require("mumu.doctor.comparing", "baseline")
    differences = comparing.differences(*comparing.run_trials())
    rows = [(row.subject, f"{row.largest:.2g}", row.allowed) for row in differences]
    say_table(("", "Largest difference", "Allowed"), rows)
    if not all(row.agrees for row in differences):
        raise MumuError(
            "The GPU does not agree with the CPU, so a rerun of your submission may not match it. "
            "Unset NVIDIA_TF32_OVERRIDE and TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, or try another build of torch."
        )
    say("The devices agree.")
