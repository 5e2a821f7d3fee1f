"""Installs Java's drivers, SPICE and the CLIPScore model, and reports which are unavailable."""

from collections.abc import Callable, Collection
from pathlib import Path

from mumu_scoring.captions import ptb, spice
from mumu_scoring.captions.clip_models import load_model
from mumu_scoring.captions.jars import install_corenlp
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import CaptionRules


def install_engines(
    rules: CaptionRules, skip: Collection[str] = (), *, corenlp: Path | None = None
) -> dict[str, str | MumuError]:
    """Install and try "java", "spice" and "clipscore". Each maps to its engine's name, or to its fault."""
    steps: dict[str, Callable[[], str]] = {
        "java": _try_tokenizer,
        "spice": lambda: _install_spice(corenlp),
        "clipscore": lambda: load_model(rules.clip).engine,
    }
    outcomes: dict[str, str | MumuError] = {}
    for name, step in steps.items():
        if name in skip:
            continue
        if name == "spice" and isinstance(outcomes.get("java"), MumuError):
            outcomes[name] = MumuError("SPICE needs Java. Run `mumu setup` again when Java works.")
            continue
        try:
            outcomes[name] = step()
        except MumuError as error:
            outcomes[name] = error
    return outcomes


def unavailable_engines(rules: CaptionRules, skip: Collection[str] = ()) -> dict[str, str]:
    """Try to install the engines. For each that fails, return the reason and the remedy."""
    outcomes = install_engines(rules, skip)
    return {name: str(outcome) for name, outcome in outcomes.items() if isinstance(outcome, MumuError)}


def _try_tokenizer() -> str:
    ptb.tokenize(["A trial."], Watch())
    return ptb.ENGINE


def _install_spice(corenlp: Path | None) -> str:
    install_corenlp(corenlp)
    spice.install(Watch())
    return spice.ENGINE
