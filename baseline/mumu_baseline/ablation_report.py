"""The findings of a study as Markdown tables."""

from collections.abc import Iterable, Sequence

from mumu_baseline.ablation import Estimate, Findings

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


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _cell(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return "="
    return f"{estimate.value:{sign}z.2f} [{estimate.low:z.2f}, {estimate.high:z.2f}]"


def as_markdown(findings: Findings) -> str:
    kind = "generated images, which say nothing about photos" if findings.generated else "images"
    parts = [
        f"# {findings.model}",
        f"Scored on {findings.images:,} held-out {kind}, with {findings.novel_categories} novel categories. "
        "Brackets hold 95% bootstrap intervals over the images.",
    ]
    if findings.image_text_model:
        parts.append(f"CLIPScore uses {findings.image_text_model}.")
    scores = [
        (title, _cell(findings.before[name]), _cell(findings.after[name]))
        for name, title in _SCORE_TITLES.items()
        if name in findings.after
    ]
    parts.append(_table(("Score", "Before training", "After training"), scores))
    if info := findings.model_info:
        parts.append(
            f"The package has {info.parameters_m:.1f} M parameters, {info.gflops_224:.1f} GFLOPs and "
            f"{info.peak_memory_gb:.2f} GB of peak memory."
        )
    if findings.effects:
        # Without SPICE or CLIPScore there is no C, and CIDEr stands in.
        columns = (
            ("tagging", "A"),
            ("detection", "B"),
            ("captioning", "C") if "captioning" in findings.after else ("cider", "CIDEr"),
        )
        rows = [
            (
                each.title,
                "on" if each.on else "off",
                *(_cell(each.gains.get(name), "+") for name, _ in columns),
            )
            for each in findings.effects
        ]
        parts.append(
            "Each mechanism's gain, with all else as in the config. `=` marks unchanged predictions."
        )
        parts.append(_table(("Mechanism", "In the config", *(title for _, title in columns)), rows))
    return "\n\n".join(parts) + "\n"
