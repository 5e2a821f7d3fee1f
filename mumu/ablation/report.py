"""What a study found, as results.json and as Markdown tables."""

from functools import partial
from pathlib import Path

import msgspec

from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.tables import markdown_table, markdown_text
from mumu_scoring.predictions import ModelInfo

ABLATION_FORMAT = 2
RESULTS_FILE = "results.md"

_table = partial(markdown_table, cell=str)

_SCORE_TITLES = {
    "tagging": "A: Macro-F1",
    "detection": "B: novel-aware mAP",
    "map_base": "mAP, base",
    "map_novel": "mAP, novel",
    "captioning": "C",
    "cider": "CIDEr",
    "spice": "SPICE",
    "clipscore": "CLIPScore",
    "final": "Final",
}


class Estimate(msgspec.Struct, frozen=True):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class Effect(msgspec.Struct, frozen=True):
    name: str
    title: str
    on: bool
    """Whether the config has it on."""
    gains: dict[str, Estimate]
    """Only the scores that the mechanism changed."""


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = ABLATION_FORMAT
    model: str
    generated: bool
    caveats: list[str]
    images: int
    novel_categories: int
    scored_tags: int
    all_tags: int
    image_text_model: str | None
    model_info: ModelInfo | None
    before: dict[str, Estimate]
    after: dict[str, Estimate]
    effects: list[Effect]


def write_findings(findings: Findings, folder: Path) -> str:
    """Write results.json and results.md, and return the second's text."""
    write_json(folder / "results.json", msgspec.to_builtins(findings))
    write_text(folder / RESULTS_FILE, text := _as_markdown(findings))
    return text


def _cell(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return "="
    return f"{estimate.value:{sign}z.2f} [{estimate.low:z.2f}, {estimate.high:z.2f}]"


def _as_markdown(findings: Findings) -> str:
    parts = [
        f"# {markdown_text(findings.model)}",
        f"Scored on {findings.images:,} held-out images, with {findings.novel_categories} novel categories. "
        f"A covers {findings.scored_tags} of the {findings.all_tags} tags. "
        "Brackets hold 95% bootstrap intervals over the images.",
        *map(markdown_text, findings.caveats),
    ]
    if findings.image_text_model:
        parts.append(f"CLIPScore uses {findings.image_text_model}.")
    columns = {"Before training": findings.before, "After training": findings.after}
    scores = [
        (title, *(_cell(column[name]) if name in column else "" for column in columns.values()))
        for name, title in _SCORE_TITLES.items()
        if name in findings.after
    ]
    parts.append(_table(("Score", *columns), scores))
    if info := findings.model_info:
        parts.append(
            f"The package has {info.parameters_m:.1f} M parameters, {info.gflops_224:.1f} GFLOPs and "
            f"{info.peak_memory_gb:.2f} GB of peak memory."
        )
    if findings.effects:
        # Without SPICE or CLIPScore there is no C, and CIDEr stands in.
        measures = (
            ("tagging", "A"),
            ("detection", "B"),
            ("map_novel", "mAP, novel"),
            ("captioning", "C") if "captioning" in findings.after else ("cider", "CIDEr"),
        )
        rows = [
            (
                effect.title,
                "on" if effect.on else "off",
                *(_cell(effect.gains.get(name), "+") for name, _ in measures),
            )
            for effect in findings.effects
        ]
        parts.append("Each mechanism's gain, with all else as in the config. `=` marks an unchanged score.")
        parts.append(_table(("Mechanism", "In the config", *(title for _, title in measures)), rows))
    return "\n\n".join(parts) + "\n"
