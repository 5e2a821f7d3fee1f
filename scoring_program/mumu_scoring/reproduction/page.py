"""The page for the jury."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mumu_scoring.common.images import open_image
from mumu_scoring.html import render_page, thumbnail_uri
from mumu_scoring.metrics.totals import SCORE_NAMES, score_names
from mumu_scoring.predictions import Detection, Prediction
from mumu_scoring.reference.stored import Reference
from mumu_scoring.reproduction.judge import Difference, Judgement
from mumu_scoring.reproduction.similarity import tag_set

_BOXES_DRAWN = 10


def render_verdict(
    judgement: Judgement,
    name: str,
    images: Mapping[str, Path] | None = None,
    scores: Mapping[str, float] | None = None,
    reference: Reference | None = None,
) -> str:
    """Without `images`, the page tells nothing of single images."""
    gallery = [_entry(one, images[one.rerun.image_id]) for one in judgement.differences] if images else []
    template = Path(__file__).with_name("verdict.html")
    names = SCORE_NAMES
    if reference is not None:
        names = score_names(reference.scored_tag_count, len(reference.rules.tag_labels))
    return render_page(template, name=name, v=judgement.verdict, gallery=gallery, scores=scores, names=names)


def _entry(difference: Difference, image: Path) -> dict[str, Any]:
    submitted, rerun = difference.submitted, difference.rerun
    return {
        "difference": difference,
        "uri": thumbnail_uri(image),
        "size": _size(image),
        "solid": _boxes(submitted, rerun),
        "dashed": _boxes(rerun, submitted),
        "only_submitted": sorted(tag_set(submitted) - tag_set(rerun)),
        "only_rerun": sorted(tag_set(rerun) - tag_set(submitted)),
    }


def _boxes(prediction: Prediction, other: Prediction) -> list[tuple[str, Any]]:
    """The most confident boxes, those that the other side lacks first."""

    def rank(detection: Detection) -> tuple[bool, float]:
        return detection in other.detections, -detection.score

    return [(one.label, one.bbox_xyxy) for one in sorted(prediction.detections, key=rank)[:_BOXES_DRAWN]]


def _size(image: Path) -> tuple[int, int]:
    from PIL import Image

    try:
        with open_image(image) as opened:
            return opened.size
    except (OSError, ValueError, Image.DecompressionBombError):
        return 1, 1
