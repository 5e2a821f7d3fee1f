"""OWL-ViT and OWLv2: pretrained open-vocabulary detectors, with a tag head and captions of their objects.

The text tower only embeds class names, and is no part of the model.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoImageProcessor, AutoModelForCausalLM, AutoModelForZeroShotObjectDetection

from ..settings import Architecture, BoxHeadSettings, ModelConfig
from .box_head import BoxQueries, keep_wanted, select_detections
from .box_ops import box_area, flip_boxes, gather_rows, vote_boxes
from .encoder import EncoderDecoder, EncoderModel, new_decoder, run_encoder
from .features import (
    ImageFeatures,
    align_grids,
    capture_outputs,
    channel_statistics,
    choose_grid,
    concatenate,
    mean_and_std,
)
from .pretrained import Pretrained, input_fields

_TOWERS = {"owlvit": "OwlViTVisionModel", "owlv2": "Owlv2VisionModel"}
_DETECTOR_FILE = "detector.safetensors"
TRAINING_TOKENS, _CAPTION_TOKENS, _CAPTION_OBJECTS = 96, 40, 8
_SCENE_TOKENS = 6
# The decoder would learn its training photos by heart from the objects' tokens.
_OBJECT_TOKEN_GAIN = 0.3
_BOX_LR_SCALE = 0.15
_SECOND_NAME_POWER = 0.3


class DetectorOutputs(NamedTuple):
    tokens: Tensor
    """[images, tokens, width]: the most confident image tokens."""
    boxes: Tensor
    """[images, tokens, 4]"""
    logits: Tensor
    """[images, tokens, classes]"""


class Detector(nn.Module):
    """OWL-ViT's own heads, under their own names. Each image token gives one box and one class embedding."""

    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.layer_norm = nn.LayerNorm(width)
        outputs = {"dense0": width, "dense1": width, "dense2": 4}
        self.box_head = nn.ModuleDict({name: nn.Linear(width, size) for name, size in outputs.items()})
        outputs = {"dense0": text_width, "logit_shift": 1, "logit_scale": 1}
        self.class_head = nn.ModuleDict({name: nn.Linear(width, size) for name, size in outputs.items()})

    def boxes(self, tokens: Tensor, cells: Tensor, side: int) -> Tensor:
        """The box of each token, which is biased towards its own cell of the grid."""
        first, second, last = self.box_head.values()
        offsets = last(functional.gelu(second(functional.gelu(first(tokens))))).float()
        ones = torch.ones_like(cells)
        prior = torch.stack([cells % side + 1, cells // side + 1, ones, ones], dim=-1) / side
        centers, sizes = (
            (offsets + (prior + 1e-4).log() - (1 + 1e-4 - prior).log()).sigmoid().chunk(2, dim=-1)
        )
        return torch.cat([centers - sizes / 2, centers + sizes / 2], dim=-1)


def class_logits(class_head: Any, tokens: Tensor, class_embeddings: Tensor) -> Tensor:
    """[images, tokens, width] -> [images, tokens, classes]"""
    embeddings = functional.normalize(class_head["dense0"](tokens), dim=-1)
    cosines = functional.linear(embeddings, class_embeddings.to(embeddings.dtype)).float()
    shift, scale = (class_head[name](tokens).float() for name in ("logit_shift", "logit_scale"))
    return (cosines + shift) * (functional.elu(scale) + 1)


@torch.no_grad()
def confident_cells(class_head: Any, grid: Tensor, class_embeddings: Tensor, count: int) -> Tensor:
    """[images, count]: the cells of a grid that most likely hold an object, the likeliest first."""
    confidences = class_logits(class_head, grid.flatten(1, 2), class_embeddings).amax(dim=2)
    return confidences.topk(min(count, confidences.shape[1])).indices


class ClassTable(nn.Module):
    """In place of a box head: the text embeddings that the detector's own class head compares with."""

    class_embeddings: Tensor

    def __init__(self, architecture: Architecture, settings: BoxHeadSettings) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("class_embeddings", torch.zeros(len(settings.classes), settings.text_width))

    def class_rows(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(embeddings)

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        return []


class _QuickGelu(nn.Module):
    """Without gradients it works in place. Three new tensors in each layer are slow on a CPU."""

    def forward(self, values: Tensor) -> Tensor:
        if torch.is_grad_enabled() or torch.jit.is_tracing():
            return values * (1.702 * values).sigmoid()
        return functional.silu(values.mul_(1.702), inplace=True).div_(1.702)


class OwlNetwork(EncoderDecoder):
    def __init__(self, vision: Any, detector_weights: dict[str, Tensor], decoder: Any) -> None:
        text_width, width = detector_weights["class_head.dense0.weight"].shape
        # An object is its token, its class embedding, its box and its confidence.
        super().__init__(vision, width + text_width + 5, decoder)
        shape = _SCENE_TOKENS + _CAPTION_OBJECTS, width
        self.set_token_statistics(torch.zeros(shape), torch.ones(shape))
        if vision.config.hidden_act == "quick_gelu":
            for layer in vision.vision_model.encoder.layers:
                layer.mlp.activation_fn = _QuickGelu()
        self.detector = Detector(width, text_width)
        self.detector.load_state_dict(detector_weights)

    def save_pretrained(self, folder: Path) -> None:
        super().save_pretrained(folder)
        save_file(self.detector.state_dict(), folder / _DETECTOR_FILE)


def _tower_class(base: Pretrained) -> Any:
    return getattr(transformers, _TOWERS[base.config["model_type"].removesuffix("_vision_model")])


def load_detector(base: Pretrained) -> tuple[Any, dict[str, Tensor]]:
    """The image tower, and the weights of the heads. OWLv2's objectness is left out: scores do not use it."""
    whole = base.load_network(AutoModelForZeroShotObjectDetection, attn_implementation="sdpa")
    with torch.device("meta"):
        vision = _tower_class(base)(whole.config.vision_config)
    vision.vision_model = getattr(whole, whole.config.model_type).vision_model
    parts = "layer_norm.", "box_head.", "class_head."
    return vision.eval(), {
        name: value for name, value in whole.state_dict().items() if name.startswith(parts)
    }


class OwlModel(EncoderModel):
    family = "owlvit"
    box_head_class = ClassTable
    is_detector = True

    @classmethod
    def supports(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") in _TOWERS

    @classmethod
    def build_network(
        cls, base: Pretrained, config: ModelConfig, texts: Iterable[str]
    ) -> tuple[Any, Any, Architecture]:
        vision, heads = load_detector(base)
        sizes = vision.config
        fields = input_fields(base.load(AutoImageProcessor), config, sizes.image_size, sizes.patch_size)
        fields["pads"] = base.config["model_type"] == "owlv2"
        named = nn.ModuleDict({"vision": vision})
        fields |= choose_grid(named, partial(run_encoder, vision), 2 * sizes.patch_size)
        decoder, tokenizer = new_decoder(config.decoder, texts)
        template = ("", "", tokenizer.bos_token)
        architecture = Architecture(
            cls.family, feature_width=sizes.hidden_size, chat_template=template, **fields
        )
        return OwlNetwork(vision, heads, decoder), tokenizer, architecture

    @classmethod
    def load_network(cls, folder: Path, dtype: torch.dtype) -> OwlNetwork:
        tower = Pretrained(str(folder / "vision"))
        vision = tower.load_network(_tower_class(tower), dtype=dtype)
        decoder = Pretrained(str(folder)).load_network(AutoModelForCausalLM, dtype=dtype)
        network = OwlNetwork(vision, load_file(folder / _DETECTOR_FILE), decoder)
        network.load_connector(folder)
        return network

    def image_encoder_modules(self) -> list[nn.Module]:
        return [self.network.vision, self.network.detector.layer_norm]

    def task_modules(self) -> list[nn.Module]:
        return [self.network.detector.box_head, self.network.detector.class_head]

    def learning_rate_scales(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.network.detector.box_head.parameters(), _BOX_LR_SCALE)

    def encode_batch(self, pixels: Tensor) -> ImageFeatures:
        architecture, network = self.settings.architecture, self.network
        with capture_outputs(
            network, architecture.grid_layers if architecture.tag_statistics else ()
        ) as layers:
            hidden = network.vision.vision_model.post_layernorm(
                self.run_image_encoder(self.normalize(pixels))
            )
        class_token, side = hidden[:, :1], int(pixels.shape[-1]) // architecture.size_step
        patches = hidden[:, 1:].unflatten(1, (side, side))  # [images, side, side, width]
        quadrants = functional.adaptive_avg_pool2d(patches.permute(0, 3, 1, 2), 2).flatten(2).mT
        tokens = torch.cat([class_token, patches.mean(dim=(1, 2))[:, None], quadrants], dim=1)
        statistics = channel_statistics(torch.cat(align_grids(list(layers.values())), -1)) if layers else None
        return ImageFeatures(tokens, network.detector.layer_norm(patches * class_token[:, None]), statistics)

    def _most_confident(
        self, features: Sequence[ImageFeatures], count: int, classes: Sequence[int] = ()
    ) -> DetectorOutputs:
        """The tokens that are most confident of any of these classes, by default of any at all."""
        detector, table = self.network.detector, self.box_head.class_embeddings
        grids: list[Any] = [image.grid for image in features]
        known = [image.cells for image in features if image.cells is not None]
        if len(known) == len(features):
            cells = torch.cat(known)[:, :count]
        else:
            wanted = table[list(classes)] if classes else table
            cells = confident_cells(detector.class_head, torch.cat(grids).to(self.dtype), wanted, count)
        rows = [gather_rows(grid.flatten(1, 2), row[None]) for grid, row in zip(grids, cells, strict=True)]
        tokens = torch.cat(rows).to(self.dtype)
        logits = class_logits(detector.class_head, tokens, table)
        return DetectorOutputs(tokens, detector.boxes(tokens, cells, grids[0].shape[1]), logits)

    def box_outputs(self, features: Sequence[ImageFeatures], queries: BoxQueries) -> DetectorOutputs:
        outputs = self._most_confident(features, TRAINING_TOKENS)
        # A pretrained head cannot read a flipped grid, so its boxes follow the flipped labels.
        return outputs._replace(boxes=flip_boxes(outputs.boxes, queries.flipped))

    def detect(self, features: ImageFeatures) -> tuple[Tensor, Tensor, Tensor]:
        wanted = self.box_head.settings.only_classes
        _, boxes, logits = self._most_confident([features], self.settings.predict.proposals, wanted)
        limit, nms_iou = self.settings.limits.detections, self.settings.predict.head_nms_iou
        boxes, scores, classes = boxes.clamp(0, 1), logits.sigmoid(), self.box_head.settings
        # Until it is fine-tuned, it answers exactly as transformers' class does.
        if not classes.base_classes:
            return select_detections(boxes, scores, classes, limit, nms_iou)
        # A token is one object, so its second names count for less.
        scores = keep_wanted(scores, classes)
        scores = scores * (scores / scores.amax(dim=2, keepdim=True).clamp_min(1e-9)) ** _SECOND_NAME_POWER
        kept, kept_scores, rows = select_detections(boxes, scores, classes, limit, nms_iou)
        return vote_boxes(kept, boxes, gather_rows(scores.mT, rows)), kept_scores, rows

    def _objects(self, features: Sequence[ImageFeatures]) -> tuple[Tensor, Tensor]:
        """The image's own tokens, then its most prominent objects', and what else is known of these."""
        with torch.no_grad():  # Captions do not train the detector.
            tokens, boxes, logits = self._most_confident(features, _CAPTION_TOKENS)
            scores = logits.amax(dim=2).sigmoid()
            order = (scores * box_area(boxes) ** 0.25).topk(min(_CAPTION_OBJECTS, scores.shape[1])).indices
            table = self.box_head.class_embeddings
            classes = (2 * gather_rows(logits, order)).softmax(dim=2) @ (table - table.mean(dim=0))
            geometry = gather_rows(torch.cat([boxes - 0.5, scores[..., None]], dim=2), order)
            # Scaled to the size of a standardised token's values.
            known = torch.cat([2 * table.shape[1] ** 0.5 * classes.float(), 8 * geometry.float()], dim=2)
        tokens = torch.cat([concatenate(features).tokens.float(), gather_rows(tokens, order).float()], dim=1)
        return tokens, functional.pad(known, (0, 0, _SCENE_TOKENS, 0))

    @torch.no_grad()
    def calibrate_captions(self, features: Sequence[ImageFeatures]) -> None:
        with_grids = [image for image in features if image.grid is not None]
        tokens, connector = self._objects(with_grids)[0], self.network.connector
        scene, objects = tokens[:, :_SCENE_TOKENS], tokens[:, _SCENE_TOKENS:].flatten(0, 1)
        for rows, values in ((slice(_SCENE_TOKENS), scene), (slice(_SCENE_TOKENS, None), objects)):
            connector.mean[rows], std = mean_and_std(values)
            connector.scale[rows] = 1 / std
        connector.scale[_SCENE_TOKENS:] *= _OBJECT_TOKEN_GAIN

    def language_tokens(self, features: Sequence[ImageFeatures]) -> Tensor:
        (tokens, known), connector = self._objects(features), self.network.connector
        rows = slice(tokens.shape[1])
        return torch.cat([(tokens - connector.mean[rows]) * connector.scale[rows], known], dim=2)
