"""Loading the image-text model that the rules name. No other ever stands in for it."""

from mumu_scoring.captions.image_text_model import ImageTextModel, unavailable
from mumu_scoring.common.errors import MumuError, OrganizerError, require
from mumu_scoring.rules import ClipRules


def load_model(rules: ClipRules) -> ImageTextModel:
    """Load from this machine if the model is here, and download it otherwise."""
    try:
        require("torch", "clip")
        require(rules.library, "clip")
    except MumuError as error:
        raise OrganizerError(f"CLIPScore cannot be computed. {error}") from error
    try:
        if rules.library == "open_clip":
            from mumu_scoring.captions import open_clip_model

            return open_clip_model.load(rules)
        from mumu_scoring.captions import transformers_model

        return transformers_model.load(rules)
    except MumuError:
        raise
    except Exception as error:  # The libraries raise errors of every kind for a model that cannot be had.
        raise unavailable(rules, " ".join(str(error).split())[:300] or type(error).__name__) from error
