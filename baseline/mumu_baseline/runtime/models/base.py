"""What all models share: one image encoder, which feeds a tag head, a box head and a language model."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from ..arrays import Array, to_device_of
from ..generation import Generator, Request
from ..settings import SETTINGS_FILE, Architecture, ModelConfig, Settings
from ..tokens import Tokens
from . import cpu
from .box_head import BoxHead, BoxQueries
from .features import ImageFeatures, align_grids, capture_outputs, channel_statistics, concatenate
from .pretrained import ModelError, Pretrained
from .tag_head import TagHead

# cuDNN's attention builds a plan for each new shape, and every decoding step has one.
_DECODING_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# On a CPU, larger images go faster one by one: their activations then stay near the cache.
_MAX_CPU_BATCHED_SIZE = 224


class TextExample(NamedTuple):
    """A prompt about the image at position `image` of a batch, and its answer, end token included."""

    image: int
    prompt: list[int]
    answer: list[int]


class ModelOutputs(NamedTuple):
    tag_logits: Tensor
    """[images, tags]"""
    token_logits: Tensor | None
    """[answer tokens, vocabulary], example after example."""
    boxes: Any
    """What `box_outputs` gives, or None."""
    features: ImageFeatures
    """What the tag head read."""


class UnifiedModel(nn.Module, Generator):
    family: ClassVar[str]
    answer_prefix: ClassVar[str] = ""
    pretrained_tasks: ClassVar[tuple[str, ...]] = ()
    """Of `caption` and `detect`, what a base model of this family can do without fine-tuning."""
    answers_questions: ClassVar[bool] = False
    box_head_class: ClassVar[Any] = BoxHead
    is_detector: ClassVar[bool] = False
    """A pretrained detector finds boxes without training, and its captions read them."""

    def __init__(self, network: Any, processor: Any, settings: Settings) -> None:
        """`processor` is transformers' processor, or only its tokenizer. The heads start at random."""
        super().__init__()
        self.network, self.processor, self.settings = network, processor, settings
        tokenizer, architecture = getattr(processor, "tokenizer", processor), settings.architecture
        size = network.get_output_embeddings().out_features
        self.tokens = Tokens(tokenizer, size, architecture.end_token, self.answer_prefix)
        self.max_positions: int = network.config.get_text_config().max_position_embeddings
        self.max_new_tokens = self.max_positions - 2
        if not architecture.grid_layers and (settings.box_head or architecture.tag_statistics):
            raise ModelError(
                f"The image encoder of {settings.base_model} gives no feature grid. "
                "Set heads.box=null and model.tag_statistics=false."
            )
        self.tag_head = TagHead(settings)
        self.box_head: Any = (
            self.box_head_class(architecture, settings.box_head) if settings.box_head else None
        )

    @classmethod
    @abstractmethod
    def supports(cls, config: dict[str, Any]) -> bool:
        """Whether a base model with this config.json is of this family."""

    @classmethod
    @abstractmethod
    def build_network(
        cls, base: Pretrained, config: ModelConfig, texts: Iterable[str]
    ) -> tuple[Any, Any, Architecture]:
        """The network in float32, its processor and its architecture. A new tokenizer learns from `texts`."""

    @classmethod
    def load_network(cls, folder: Path, dtype: torch.dtype) -> Any:
        return Pretrained(str(folder)).load_network(
            AutoModelForImageTextToText, dtype=dtype, attn_implementation="sdpa"
        )

    @classmethod
    def load(
        cls,
        folder: Path,
        settings: Settings,
        *,
        dtype: torch.dtype | None = None,
        with_processor: bool = False,
    ) -> Self:
        """Load a checkpoint, by default in the precision of its `predict` options. Nothing is downloaded.

        Prediction needs only the tokenizer. Saving again needs the whole processor, and so torchvision.
        """
        network = cls.load_network(folder, dtype or _inference_dtype(settings))
        processor = Pretrained(str(folder)).load(AutoProcessor if with_processor else AutoTokenizer)
        model = cls(network, processor, settings)
        for name, head in model.heads.items():
            head.load_state_dict(load_file(folder / f"{name}.safetensors"))
        return model.eval()

    def save(self, folder: Path) -> None:
        """Write a checkpoint: all that `load` needs, and no path."""
        self.network.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        for name, head in self.heads.items():
            save_file(head.state_dict(), folder / f"{name}.safetensors")
        (folder / SETTINGS_FILE).write_bytes(msgspec.yaml.encode(self.settings))

    @property
    def requirements(self) -> list[str]:
        """The packages that it needs beyond the runtime's own."""
        return []

    @property
    def max_image_size(self) -> int | None:
        """None if the encoder takes any multiple of its `size_step`."""
        return None

    def forward(
        self,
        images: Tensor | Sequence[ImageFeatures],
        examples: Sequence[TextExample] = (),
        box_queries: BoxQueries | None = None,
    ) -> ModelOutputs:
        """The training pass, on uint8 pixels [images, 3, size, size] or on each image's cached features."""
        if isinstance(images, Tensor):
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.trains_image_encoder):
                images = self.encode(images)
        boxes, token_logits = None, None
        if box_queries is not None and self.box_head is not None:
            boxes = self.box_outputs([images[row] for row in box_queries.rows], box_queries)
        if rows := sorted({example.image for example in examples}):
            examples = [example._replace(image=rows.index(example.image)) for example in examples]
            token_logits = self.answer_logits(self.language_tokens([images[row] for row in rows]), examples)
        features = concatenate(images)
        return ModelOutputs(self.tag_head(features), token_logits, boxes, features)

    def box_outputs(self, features: Sequence[ImageFeatures], queries: BoxQueries) -> Any:
        return self.box_head(concatenate(features, with_grid=True).grid, queries)

    def language_tokens(self, features: Sequence[ImageFeatures]) -> Tensor:
        """What the language model reads of each image: [images, tokens, width]"""
        return concatenate(features).tokens

    def encode(self, pixels: Array) -> list[ImageFeatures]:
        """uint8 [images, 3, size, size] -> each image's features."""
        # One memory layout, however the pixels came, since kernels round by layout.
        pixels = self.to_device(pixels).contiguous()
        singly = pixels.is_cpu and pixels.shape[-1] > _MAX_CPU_BATCHED_SIZE and not torch.is_grad_enabled()
        with cpu.fast_attention(self.device, self.dtype):
            batches = [self.encode_batch(part) for part in (pixels.split(1) if singly else [pixels])]
        return [image for features in batches for image in features.unbind()]

    def encode_batch(self, pixels: Tensor) -> ImageFeatures:
        architecture = self.settings.architecture
        tokens, grid = self.image_tokens_and_grid(self.normalize(pixels))
        statistics = channel_statistics(grid) if architecture.tag_statistics and grid is not None else None
        return ImageFeatures(tokens, grid if self.box_head is not None else None, statistics)

    def normalize(self, pixels: Tensor) -> Tensor:
        architecture = self.settings.architecture
        mean, std = self.to_device(torch.tensor([architecture.mean, architecture.std]))[..., None, None]
        normalized = ((pixels / 255 - mean) / std).to(self.dtype)
        return normalized.flip(1) if architecture.bgr else normalized

    def image_tokens_and_grid(self, pixel_values: Tensor) -> tuple[Tensor, Tensor | None]:
        architecture = self.settings.architecture
        layers = architecture.grid_layers if self.box_head is not None or architecture.tag_statistics else ()
        with capture_outputs(self.network, layers) as outputs:
            tokens = self.run_image_encoder(pixel_values)
        return tokens, torch.cat(align_grids(list(outputs.values())), dim=-1) if layers else None

    @abstractmethod
    def run_image_encoder(self, pixel_values: Tensor) -> Tensor:
        """[images, 3, size, size] -> [images, tokens, width]"""

    @abstractmethod
    def answer_logits(self, image_tokens: Tensor, examples: Sequence[TextExample]) -> Tensor:
        """Teacher forcing: [answer tokens, vocabulary]. The examples come in the order of their images."""

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """No gradients, and no TF32: a GPU would round convolutions to 10 bits, and so drift from a CPU."""
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield

    def predict_tags(self, features: Sequence[ImageFeatures]) -> list[list[float]]:
        return self.tag_head(concatenate(features)).float().sigmoid().tolist()

    def predict_boxes(self, features: Sequence[ImageFeatures]) -> list[tuple[list, ...]]:
        """For each image: its boxes in unit coordinates, their scores and their classes."""
        # As with the encoder, a CPU is faster with one large grid at a time.
        singly = self.device.type == "cpu" or not features
        batches = [[image] for image in features] if singly else [features]
        detections = (self.detect(concatenate(batch, with_grid=True)) for batch in batches)
        return [row for columns in detections for row in zip(*(c.tolist() for c in columns), strict=True)]

    def detect(self, features: ImageFeatures) -> tuple[Tensor, Tensor, Tensor]:
        assert self.box_head is not None and features.grid is not None
        options, limit = self.settings.predict, self.settings.limits.detections
        return self.box_head.detect(features.grid, options.proposals, limit, options.head_nms_iou)

    def generate(self, prefills: Sequence[Any], requests: Sequence[Request]) -> list[list[Any]]:
        with sdpa_kernel(_DECODING_KERNELS):
            return super().generate(prefills, requests)

    def answer(self, parts: Sequence[str | Image.Image], max_new_tokens: int) -> str:
        """Answer a free question of the QA tracks, greedily. The images are RGB."""
        with self.inference_mode(), sdpa_kernel(_DECODING_KERNELS):
            return self._answer(parts, max_new_tokens)

    def _answer(self, parts: Sequence[str | Image.Image], max_new_tokens: int) -> str:
        raise NotImplementedError

    def for_inference(self, device: torch.device | str | None = None) -> Self:
        """Freeze it, and give it the precision of its `predict` options. int8 always runs on the CPU."""
        is_int8, dtype = self.settings.predict.precision == "int8", _inference_dtype(self.settings)
        device = torch.device(
            "cpu" if is_int8 else device or ("cuda" if torch.cuda.is_available() else "cpu")
        )
        # Rotary position tables lose too much in half precision.
        buffers = (buffer for name, buffer in self.network.named_buffers() if "inv_freq" not in name)
        for tensor in (*self.network.parameters(), *buffers):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
        if is_int8:
            cpu.quantize(self.network)
        if device.type == "cpu":
            cpu.use_onednn_if_faster(self.network)
        return self.requires_grad_(False).eval().to(device)

    @property
    def heads(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_children() if name != "network"}

    @abstractmethod
    def image_encoder_modules(self) -> list[nn.Module]:
        """What `train.freeze_image_encoder` freezes."""

    @abstractmethod
    def task_modules(self) -> list[nn.Module]:
        """The pretrained parts after the image encoder, which LoRA adapts."""

    def new_modules(self) -> list[nn.Module]:
        """The parts of the network that start with random weights, and so learn like a head."""
        return []

    def learning_rate_scales(self) -> dict[nn.Parameter, float]:
        """Factors on the learning rate of some pretrained parameters."""
        return {}

    @property
    def trains_image_encoder(self) -> bool:
        return any(p.requires_grad for module in self.image_encoder_modules() for p in module.parameters())

    def train(self, mode: bool = True) -> Self:
        """A frozen image encoder stays in evaluation mode."""
        super().train(mode)
        if not self.trains_image_encoder:
            for module in self.image_encoder_modules():
                module.eval()
        return self

    def enable_activation_checkpointing(self) -> None:
        self.network.activation_checkpointing_enable()

    @property
    def device(self) -> torch.device:
        return self.network.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.get_input_embeddings().weight.dtype

    def to_device(self, values: Any) -> Tensor:
        """Unlike `torch.tensor(device=...)`, this does not wait for the device."""
        return to_device_of(self.network.get_input_embeddings().weight, values)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.network.get_input_embeddings()(tokens)

    def lm_head(self, hidden: Tensor) -> Tensor:
        return self.network.get_output_embeddings()(hidden)

    def pad(self, rows: Sequence[Sequence[int]], *, left: bool = False) -> tuple[Tensor, Tensor]:
        """Stack rows of unequal length. The mask is true on what was given."""
        longest = max(map(len, rows))
        filler = [[self.tokens.end] * (longest - len(row)) for row in rows]
        padded = [[*gap, *row] if left else [*row, *gap] for row, gap in zip(rows, filler, strict=True)]
        mask = torch.arange(longest) < torch.tensor([len(row) for row in rows])[:, None]
        return self.to_device(padded), self.to_device(mask.flip(1) if left else mask)


def _inference_dtype(settings: Settings) -> torch.dtype:
    precision = settings.predict.precision
    return torch.float32 if precision == "int8" else getattr(torch, precision)


def causal_mask(attention_mask: Tensor, queries: int) -> Tensor:
    """[rows, keys] -> [rows, 1, queries, keys], for the last positions.

    transformers takes a mask of four dimensions as it is. Any other it reads, and so waits for the device.
    """
    keys = attention_mask.shape[1]
    ahead = torch.arange(keys, device=attention_mask.device)
    ahead = ahead - ahead[keys - queries :, None]
    return ((attention_mask[:, None] & (ahead < 0)) | (ahead == 0))[:, None]
