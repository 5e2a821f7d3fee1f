"""What a study found: the content of its results.json."""

import msgspec

import mumu_scoring

ABLATION_FORMAT = 1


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
    """Only the scores whose inputs the mechanism changed."""


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = ABLATION_FORMAT
    model: str
    generated: bool
    images: int
    novel_categories: int
    image_text_model: str | None
    model_info: mumu_scoring.ModelInfo | None
    before: dict[str, Estimate]
    after: dict[str, Estimate]
    effects: list[Effect]
