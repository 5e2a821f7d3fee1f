"""The rules of the ranking in words. The prizes page, the ranking and the published results all use these."""

from mumu_scoring.rules import Prizes, Rules

BEST_EFFICIENCY = "Best Efficiency"
BEST_ARCHITECTURE = "Best Unified Architecture"
BEST_STUDENT_TEAM = "Best Student Team"


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def award_rule(name: str, prizes: Prizes) -> str:
    rules = {
        BEST_EFFICIENCY: "The highest E, and then the rank, among the teams whose ranked upload has at least "
        f"{percent(prizes.efficiency_floor)} of the best verified score before E.",
        BEST_STUDENT_TEAM: "The highest rank among the teams that registered as students only.",
        BEST_ARCHITECTURE: "The jury decides, from what the reruns show of how much the three tasks share.",
    }
    return rules.get(name, "The jury decides.")


def order_rule(prizes: Prizes) -> str:
    return (
        "Each team is ranked by its best upload: by the final score to four decimals, then by lower peak "
        "memory, fewer parameters and higher B. After those come higher A, C and E, fewer GFLOPs and the "
        "earlier upload. Measured costs replace declared ones. Two memory figures count as equal, in E too, "
        f"if one was measured and they are within {percent(prizes.memory_tolerance)}."
    )


def _weighted_sum(*terms: tuple[float, str]) -> str:
    return " + ".join(f"{weight:g} × {name}" for weight, name in terms if weight) or "0"


def ranking_rules(rules: Rules) -> list[str]:
    tasks, captions, costs = rules.weights, rules.captioning.weights, rules.efficiency.coefficients
    final = _weighted_sum((tasks.tagging, "A"), (tasks.detection, "B"), (tasks.captioning, "C"))
    metrics = (captions.cider, "CIDEr"), (captions.spice, "SPICE"), (captions.clipscore, "CLIPScore")
    sizes = (costs.alpha, "GB of memory"), (costs.beta, "millions of parameters"), (costs.gamma, "GFLOPs")
    parts = {
        "A is the Macro-F1 of the tags.": tasks.tagging,
        f"B is the mAP of the boxes, {percent(rules.detection.novel_weight)} of it on novel categories.": (
            tasks.detection
        ),
        f"C is {_weighted_sum(*metrics)}.": tasks.captioning,
    }
    return [
        f"The final score is ({final}) × E.",
        " ".join(text for text, weight in parts.items() if weight),
        f"E is 1 / (1 + {_weighted_sum(*sizes)}).",
        f"One model does all three tasks, with at most {rules.limits.parameters_m:g} M parameters and "
        f"{rules.limits.peak_memory_gb:g} GB of memory. A rerun must reproduce its predictions.",
        order_rule(rules.prizes),
    ]
