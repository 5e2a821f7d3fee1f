"""The classes that the box head looks for, and their text embeddings. No package holds the text encoder."""

import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoProcessor

from mumu_baseline.building import model_errors
from mumu_baseline.config import SIGLIP, SPELLING, BoxConfig, Config
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.models import UnifiedModel, cpu
from mumu_baseline.runtime.models.pretrained import ModelError, Pretrained
from mumu_baseline.runtime.settings import BoxHeadSettings, Category
from mumu_baseline.runtime.vocabulary import Vocabulary, listed_names
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.cache import cache_entry
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.plurals import singular
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.common.textfiles import read_text
from mumu_scoring.text_rules import normalize_label, single_line

_GENERAL_CLASSES = Path(__file__).with_name("general_classes.txt")
_GENERAL_EMBEDDINGS = Path(__file__).with_name("general_embeddings.npz")
_SPELLING_WIDTH = 128
_PROMPT = "a photo of a {}."
_BATCH_SIZE = 32


def label_of(category: Category) -> str:
    return normalize_label(single_line(category.name))


def general_classes() -> list[str]:
    lines = (line for line in read_text(_GENERAL_CLASSES).splitlines() if not line.startswith("#"))
    listed = [Category(name=line) for line in lines]
    return list(map(Vocabulary(listed).display_name, (category.name for category in listed)))


def choose_classes(categories: Sequence[Category], others: Iterable[str]) -> list[str]:
    """The categories, then each other class that is no synonym or other number of an earlier one."""
    lookup = Vocabulary(categories).lookup
    added: dict[tuple[str, ...], str] = {}
    for name in others:
        *rest, last = name.split()
        if not lookup(name.split()):
            added.setdefault((*rest, singular(last)), name)
    return [*map(label_of, categories), *added.values()]


def embed_categories(
    text_encoder: str, categories: Sequence[Category], progress: Progress = no_progress
) -> Tensor:
    """A category's synonyms share its row, or the scorer would count their boxes as duplicates."""
    display_name = Vocabulary(categories).display_name
    texts = [list(map(display_name, (category.name, *category.synonyms))) for category in categories]
    rows = embed_texts(text_encoder, [text for names in texts for text in names], progress)
    return torch.stack([names[0] + names.mean(dim=0) for names in rows.split(list(map(len, texts)))]) / 2


def text_encoder_of(config: Config | None, model: UnifiedModel) -> str:
    """A pretrained detector only understands its own."""
    if model.is_detector:
        return (config and config.model.name) or model.settings.base_model
    return config.heads.box.text_encoder if config and config.heads.box else SIGLIP


def plan_box_head(
    config: Config,
    model: UnifiedModel,
    categories: Sequence[Category],
    untrained: Sequence[str] = (),
    progress: Progress = no_progress,
) -> tuple[BoxHeadSettings, Tensor]:
    """The settings of a head for these categories, and its classes' text embeddings.

    It also looks for the `untrained` names, and for the classes that the `model` already has.
    """
    box, earlier = config.heads.box or BoxConfig(), model.settings.box_head
    others = [*untrained, *(earlier.classes if earlier else ())]
    others += general_classes() if box.general_names else ()
    if not (categories or others):
        others = list(map(label_of, config.predict.categories))
    if not (classes := choose_classes(categories, others)):
        raise MumuError("There is no class to detect. Train on boxes, or leave heads.box.general_names on.")
    unboxed = (Category(name=name) for name in classes[len(categories) :])
    embeddings = embed_categories(text_encoder_of(config, model), [*categories, *unboxed], progress)
    sizes = box.width, box.embedding_width, box.dropout, embeddings.shape[1]
    return BoxHeadSettings(*sizes, tuple(classes), len(categories)), embeddings


def add_detector_classes(model: UnifiedModel, config: Config) -> UnifiedModel:
    """Give a pretrained detector its classes, which is all that it needs to find boxes."""
    if model.is_detector:
        head, embeddings = plan_box_head(config, model, model.settings.trained_categories)
        model.settings = msgspec.structs.replace(model.settings, box_head=head)
        model.box_head = model.box_head_class(model.settings.architecture, head)
        model.box_head.class_embeddings.copy_(model.box_head.class_rows(embeddings))
    return model


def add_listed_classes(model: UnifiedModel, text_encoder: str) -> None:
    """Give a trained box head the categories of its `predict` options, in place of their synonyms."""
    settings, head = model.settings, model.box_head
    trained = Vocabulary(settings.trained_categories).lookup
    listed = list(
        {label_of(c): c for c in settings.predict.categories if not trained(label_of(c).split())}.values()
    )
    if head is None:
        return
    is_listed, stored = Vocabulary(listed).lookup, head.settings
    kept = [
        row
        for row, name in enumerate(stored.classes)
        if row < stored.base_classes or not is_listed(name.split())
    ]
    classes = (*(stored.classes[row] for row in kept), *map(label_of, listed))
    added = [head.class_rows(embed_categories(text_encoder, listed))] if listed else []
    state = head.state_dict() | {"class_embeddings": torch.cat([head.class_embeddings[kept], *added])}
    wanted = listed_names(settings) if settings.predict.only_listed else {}
    only = tuple(row for row, name in enumerate(classes) if name in wanted)
    box_head = msgspec.structs.replace(stored, classes=classes, listed_classes=len(listed), only_classes=only)
    model.settings = msgspec.structs.replace(settings, box_head=box_head)
    model.box_head = model.box_head_class(settings.architecture, box_head).eval()
    model.box_head.load_state_dict(state)


def find_dual_encoder(name: str) -> Pretrained:
    try:
        return Pretrained(name).resolve()
    except ModelError as error:
        raise MumuError(
            f"{error}\nThe heads learn from it. Download it elsewhere and name its folder in "
            "heads.box.text_encoder, heads.box.teacher and heads.tags.teacher. "
            "Or train without it: --set heads.box=null --set heads.tags=null"
        ) from error


def dual_encoder_digest(name: str) -> str:
    base = find_dual_encoder(name)
    return digest_of((base.name, base.revision) if base.revision else fingerprint(Path(base.name)))


@lru_cache(maxsize=1)
def load_dual_encoder(name: str) -> tuple[Any, Any]:
    """A model such as CLIP or SigLIP on the best device, and its processor."""
    base = find_dual_encoder(name)
    with model_errors(f"{name} for the heads"):
        network, processor = base.load_network(AutoModel, strict=False), base.load(AutoProcessor)
    if not (hasattr(network, "get_text_features") and hasattr(network, "get_image_features")):
        raise MumuError(f"{name} does not embed images and texts apart, as CLIP and SigLIP do.")
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if not on_gpu and cpu.has_bfloat16() else torch.float32
    # Not frozen: torch would then copy the weights of SigLIP's pooling for each patch, at twice the time.
    return network.eval().to("cuda" if on_gpu else "cpu", dtype), processor


def embed_texts(text_encoder: str, texts: Sequence[str], progress: Progress = no_progress) -> Tensor:
    """A unit vector for each class name. Each is computed once on a machine."""
    if text_encoder == SPELLING:
        return functional.normalize(torch.from_numpy(np.stack(list(map(_spelling_embedding, texts)))).float())
    key = digest_of(dual_encoder_digest(text_encoder), _PROMPT)
    with cache_entry(cache_folder() / "class-embeddings" / f"{key}.safetensors") as file:
        known = load_file(file) if file.is_file() else _shipped_embeddings(key)
        missing = [text for text in dict.fromkeys(texts) if digest_of(text) not in known]
        for start in range(0, len(missing), _BATCH_SIZE):
            batch = missing[start : start + _BATCH_SIZE]
            known |= {
                digest_of(t): row.clone() for t, row in zip(batch, _encode(text_encoder, batch), strict=True)
            }
            progress("Embedding names", start + len(batch), len(missing))
        if missing:
            with atomic_file(file) as scratch:
                save_file(known, scratch)
    return functional.normalize(torch.stack([known[digest_of(text)].float() for text in texts]))


def _shipped_embeddings(key: str) -> dict[str, Tensor]:
    """SigLIP's of the general list, which would take it minutes on a CPU. They need to be normalised."""
    with np.load(_GENERAL_EMBEDDINGS) as stored:
        rows = zip(stored["texts"].tolist(), stored["rows"], strict=True) if stored["key"] == key else ()
        return {digest_of(text): torch.tensor(row) for text, row in rows}


def store_general_embeddings() -> None:
    """Run this after changing the general list."""
    texts, key = general_classes(), digest_of(dual_encoder_digest(SIGLIP), _PROMPT)
    rows = embed_texts(SIGLIP, texts)
    rows = (127 * rows / rows.abs().amax(dim=1, keepdim=True)).round().to(torch.int8)
    np.savez_compressed(_GENERAL_EMBEDDINGS, key=key, texts=texts, rows=rows.numpy())


def _spelling_embedding(text: str) -> np.ndarray:
    generators = (np.random.default_rng(zlib.crc32(word.encode())) for word in text.split())
    return np.sum([generator.standard_normal(_SPELLING_WIDTH) for generator in generators], axis=0)


@torch.no_grad()
def _encode(text_encoder: str, texts: Sequence[str]) -> Tensor:
    network, processor = load_dual_encoder(text_encoder)
    # SigLIP reads the last position, so the padding has to be that of its training. CLIP is causal.
    length = min(
        network.config.get_text_config().max_position_embeddings, processor.tokenizer.model_max_length
    )
    inputs = processor.tokenizer(
        [_PROMPT.format(text) for text in texts],
        padding="max_length" if network.config.model_type.startswith("siglip") else "longest",
        max_length=length,
        truncation=True,
        split_special_tokens=True,
        return_tensors="pt",
    )
    return (
        functional.normalize(network.get_text_features(**inputs.to(network.device)).pooler_output)
        .half()
        .cpu()
    )
