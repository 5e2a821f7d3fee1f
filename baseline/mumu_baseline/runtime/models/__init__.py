"""The torch models, one file each. A new one is added to `MODELS`."""

from .base import UnifiedModel
from .chat import ChatModel
from .encoder import EncoderModel
from .florence2 import Florence2Model
from .owl import OwlModel

__all__ = ["MODELS", "ChatModel", "EncoderModel", "Florence2Model", "OwlModel", "UnifiedModel"]

MODELS: dict[str, type[UnifiedModel]] = {
    model.family: model for model in (Florence2Model, OwlModel, ChatModel, EncoderModel)
}
