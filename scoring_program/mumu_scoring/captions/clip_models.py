"""Loading the image-text model that the rules name. No other ever stands in for it."""

from mumu_scoring.captions.image_text_model import ImageTextModel, local_copy, unavailable
from mumu_scoring.common.errors import MumuError, OrganizerError, require
from mumu_scoring.common.hub import has_weights
from mumu_scoring.rules import ClipRules


def is_downloaded(rules: ClipRules) -> bool:
    """Whether the weights are on this machine. They are not loaded, and the network is not asked."""
    require(rules.library, "clip")
    if rules.library == "open_clip":
        from mumu_scoring.captions import open_clip_model

        return open_clip_model.is_downloaded(rules)
    return has_weights(local_copy(rules.model) or rules.model)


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
