"""The torch models, one file each. A new one is added to `MODELS`."""

from .base import UnifiedModel
from .chat import ChatModel
from .encoder import EncoderModel
from .florence2 import Florence2Model

__all__ = ["MODELS", "ChatModel", "EncoderModel", "Florence2Model", "UnifiedModel"]

MODELS: dict[str, type[UnifiedModel]] = {
    model.family: model for model in (Florence2Model, ChatModel, EncoderModel)
}
