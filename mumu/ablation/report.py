"""The findings of a study as Markdown tables."""

from functools import partial

from mumu.ablation.findings import Estimate, Findings
from mumu_scoring.common.tables import markdown_table, markdown_text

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


def _cell(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return "="
    return f"{estimate.value:{sign}z.2f} [{estimate.low:z.2f}, {estimate.high:z.2f}]"


def as_markdown(findings: Findings) -> str:
    kind = "generated images, which say nothing about photos" if findings.generated else "images"
    parts = [
        f"# {markdown_text(findings.model)}",
        f"Scored on {findings.images:,} held-out {kind}, with {findings.novel_categories} novel categories. "
        "Brackets hold 95% bootstrap intervals over the images.",
    ]
    if findings.image_text_model:
        parts.append(f"CLIPScore uses {findings.image_text_model}.")
    columns = {"Before training": findings.before, "After training": findings.after}
    shown = {title: scores for title, scores in columns.items() if scores}
    scores = [
        (title, *(_cell(column[name]) for column in shown.values()))
        for name, title in _SCORE_TITLES.items()
        if name in findings.after
    ]
    parts.append(_table(("Score", *shown), scores))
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
                each.title,
                "on" if each.on else "off",
                *(_cell(each.gains.get(name), "+") for name, _ in measures),
            )
            for each in findings.effects
        ]
        parts.append(
            "Each mechanism's gain, with all else as in the config. `=` marks unchanged predictions."
        )
        parts.append(_table(("Mechanism", "In the config", *(title for _, title in measures)), rows))
    return "\n\n".join(parts) + "\n"
