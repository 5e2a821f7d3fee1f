"""The caption metrics: CIDEr-D, SPICE and CLIPScore. Not part of the public API."""

from mumu_scoring.captions.engines import install_engines, unavailable_engines
from mumu_scoring.captions.prepare import Prepared, prepare_captions, read_prepared
from mumu_scoring.captions.score import CaptionScores, score_captions
from mumu_scoring.captions.store import CaptionedImage, read_reference_captions

__all__ = [
    "CaptionScores",
    "CaptionedImage",
    "Prepared",
    "install_engines",
    "prepare_captions",
    "read_prepared",
    "read_reference_captions",
    "score_captions",
    "unavailable_engines",
]
