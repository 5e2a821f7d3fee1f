"""The rules for the demo, which makes do with the engines that this machine can get and says so."""

import logging
from typing import Any

from mumu_scoring.captions import unavailable_engines
from mumu_scoring.rules import load_rules, rules_with

logger = logging.getLogger(__name__)

STAND_IN_CLIP = {"library": "transformers", "model": "google/siglip-base-patch16-224", "pretrained": None}


def demo_rules() -> tuple[dict[str, Any], list[str]]:
    """The changes to the default rules, and a sentence for each that says what was done instead."""
    defaults = load_rules()
    missing = unavailable_engines(defaults.captioning)
    if "java" in missing:
        logger.warning("%s", missing["java"])
        weights = _without(defaults.weights, {"captioning"})
        return {"weights": weights}, ["Java is missing, so captions are not scored and C has the weight 0."]
    captioning: dict[str, Any] = {}
    instead = []
    if "clipscore" in missing:
        logger.warning("%s", missing["clipscore"])
        stand_in = rules_with({"captioning": {"clip": STAND_IN_CLIP}}).captioning
        if "clipscore" not in unavailable_engines(stand_in, skip=["spice"]):
            captioning["clip"] = STAND_IN_CLIP
            del missing["clipscore"]
            instead.append(f"OpenAI's CLIP could not be had, so CLIPScore uses {STAND_IN_CLIP['model']}.")
    if "spice" in missing:
        logger.warning("%s", missing["spice"])
    if missing:
        captioning["weights"] = _without(defaults.captioning.weights, set(missing))
        instead += [
            f"{metric} could not be had, so it is skipped and has the weight 0." for metric in missing
        ]
    return ({"captioning": captioning} if captioning else {}), instead


def _without(weights: Any, dropped: set[str]) -> dict[str, float]:
    """The other weights, scaled to add up to 1 again."""
    kept = {name: 0.0 if name in dropped else getattr(weights, name) for name in weights.__struct_fields__}
    return {name: weight / sum(kept.values()) for name, weight in kept.items()}
