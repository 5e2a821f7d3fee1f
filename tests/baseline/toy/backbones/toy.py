from torch import nn
from transformers import LlamaForCausalLM

from .base import load_whole
from .chat import ChatBackbone


class ToyNetwork(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.patches = nn.Sequential(nn.Conv2d(3, config.hidden_size, 16, stride=16))


class ToyBackbone(ChatBackbone):
    answer_prefix = ""

    @classmethod
    def load_network(cls, folder, **options):
        return load_whole(ToyNetwork, folder, **options)

    def embed_pixels(self, pixel_values):
        return self.network.patches(pixel_values).flatten(2).mT


BACKBONE = ToyBackbone
