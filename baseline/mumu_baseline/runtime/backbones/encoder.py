"""A plain image encoder, whose pooled features open the text of a small caption decoder."""

from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM

from ..generation.arrays import Array
from .base import ImageFeatures, Prompts, load_whole, on_one_grid
from .chat import ChatBackbone

_POOLED_SIDE = 6
_CONNECTOR_FILE = "connector.safetensors"


class CaptionedEncoder(nn.Module):
    """Answers to the same calls as transformers' image-text models."""

    base_model_prefix = ""

    def __init__(self, vision: Any, feature_width: int, decoder: Any) -> None:
        super().__init__()
        self.vision, self.decoder, self.config = vision, decoder, decoder.config
        width = decoder.config.hidden_size
        self.connector = nn.Sequential(nn.Dropout(0.2), nn.Linear(feature_width, width), nn.LayerNorm(width))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Batch statistics would make an image's loss depend on its neighbours.
        self.vision.eval()
        return self

    def get_input_embeddings(self) -> nn.Embedding:
        return self.decoder.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Linear:
        return self.decoder.get_output_embeddings()

    def get_decoder(self) -> nn.Module:
        return self.decoder.get_decoder()

    def save_pretrained(self, folder: Path) -> None:
        self.vision.save_pretrained(folder / "vision")
        self.decoder.save_pretrained(folder)
        save_file(self.connector.state_dict(), folder / _CONNECTOR_FILE)


class EncoderBackbone(ChatBackbone):
    # It only writes captions, so it needs no words to be asked for one.
    prompts = Prompts(caption="", describe="", detect="", ground="{}")
    answer_prefix = ""

    @classmethod
    def load_network(cls, folder: Path, **options: Any) -> CaptionedEncoder:
        connector = load_file(folder / _CONNECTOR_FILE)
        vision = load_whole(AutoModel, folder / "vision", **options)
        decoder = load_whole(AutoModelForCausalLM, folder, **options)
        network = CaptionedEncoder(vision, connector["1.weight"].shape[1], decoder)
        network.connector.load_state_dict(connector)
        return network

    def encode_images(self, pixels: Array, *, with_grid: bool = False) -> ImageFeatures:
        with self.recording(self.architecture.grid_layers) as depths:
            self.embed_pixels(self.normalise(pixels))
        grids = on_one_grid(depths)
        summaries = [_summary(depth, grid) for depth, grid in zip(depths, grids, strict=True)]
        grid = torch.cat(grids, dim=-1)
        # Early layers are among the tokens, since blur and noise hardly reach the last one.
        pooled = functional.adaptive_avg_pool2d(grid.permute(0, 3, 1, 2), _POOLED_SIDE).flatten(2).mT
        tokens = torch.cat([torch.cat(summaries, dim=-1)[:, None], pooled], dim=1)
        return ImageFeatures(tokens, grid if with_grid else None)

    def embed_pixels(self, pixel_values: Tensor) -> Tensor:
        return run_encoder(self.network.vision, pixel_values)

    def opening(self, image_tokens: Tensor) -> Tensor:
        return super().opening(self.network.connector(image_tokens.to(self.dtype)))


def run_encoder(vision: Any, pixel_values: Tensor) -> Tensor:
    # Some ViTs take another size than their own only when told to. The other encoders ignore this.
    options = {} if vision.config.model_type == "timm_wrapper" else {"interpolate_pos_encoding": True}
    return vision(pixel_values=pixel_values, **options).last_hidden_state


def _summary(depth: Tensor, grid: Tensor) -> Tensor:
    """The class token if there is one, and else the mean."""
    if depth.ndim == 3 and depth.shape[1] > grid.shape[1] ** 2 and depth.shape[2] == grid.shape[3]:
        return functional.layer_norm(depth[:, 0], depth.shape[-1:])
    return grid.mean(dim=(1, 2))


BACKBONE = EncoderBackbone
