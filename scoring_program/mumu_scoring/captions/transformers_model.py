"""Image-text models of transformers: CLIP, SigLIP and others that embed images and texts apart."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
import transformers
from PIL.Image import Image

from mumu_scoring.captions.image_text_model import ImageTextModel, TextBatch, local_copy, unavailable
from mumu_scoring.rules import ClipRules

_BATCH = 16
# These are causal and read the end token. SigLIP reads the last position, so its padding must stay.
_UNPADDED_TYPES = ("clip", "metaclip_2")


class TransformersModel(ImageTextModel):
    def __init__(self, network: Any, processor: Any, name: str) -> None:
        super().__init__(network, name)
        self._processor = processor
        processor.tokenizer.split_special_tokens = True  # In a caption, an end token is text.
        positions = network.config.get_text_config().max_position_embeddings
        self._context = min(positions, processor.tokenizer.model_max_length)

    def embed_images(self, images: Sequence[Image]) -> torch.Tensor:
        inputs = self._processor(images=[image.convert("RGB") for image in images], return_tensors="pt")
        return _pooled(self.network.get_image_features(**inputs.to(self.device)))

    def text_batches(self, texts: Sequence[str], *, plain: bool) -> Iterator[TextBatch]:
        padding = (
            "longest" if self.network.config.model_type in _UNPADDED_TYPES and not plain else "max_length"
        )
        order = sorted(range(len(texts)), key=lambda row: (len(texts[row]), texts[row]))
        for start in range(0, len(order), _BATCH):
            rows = order[start : start + _BATCH]
            inputs = self._processor(
                text=[texts[row] for row in rows],
                padding=padding,
                truncation=True,
                max_length=self._context,
                return_tensors="pt",
            )
            yield rows, partial(self._embed_texts, inputs)

    def _embed_texts(self, inputs: Any) -> torch.Tensor:
        return _pooled(self.network.get_text_features(**inputs.to(self.device)))


def _pooled(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output.pooler_output


def load(rules: ClipRules) -> TransformersModel:
    folder = local_copy(rules.model)
    source = str(folder or rules.model)
    try:
        network, processor = _load(source, rules, local_files_only=True)
    except (OSError, ValueError, TypeError):
        if folder:
            raise
        network, processor = _load(source, rules, local_files_only=False)
    name = folder.resolve().name if folder else rules.model
    return TransformersModel(network, processor, f"{name}, transformers {version('transformers')}")


def _load(source: str, rules: ClipRules, *, local_files_only: bool) -> tuple[Any, Any]:
    options = {"local_files_only": local_files_only, "trust_remote_code": False}
    with _quiet(keep_bars=not local_files_only):
        network, report = transformers.AutoModel.from_pretrained(
            source, dtype=torch.float32, use_kernels=False, output_loading_info=True, **options
        )
    if not (hasattr(network, "get_text_features") and hasattr(network, "get_image_features")):
        raise unavailable(rules, "It does not embed images and texts apart, as CLIP and SigLIP do.")
    if missing := sorted(report["missing_keys"]):
        raise unavailable(rules, f"Its files lack {len(missing)} weights, such as {missing[0]}.")
    with _quiet(keep_bars=not local_files_only):
        return network, transformers.AutoProcessor.from_pretrained(source, **options)


@contextmanager
def _quiet(*, keep_bars: bool) -> Iterator[None]:
    """Silence transformers' warnings of unused settings, and its progress bars unless `keep_bars`."""
    verbosity, had_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    if not keep_bars:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()
