"""Image-text models of open_clip."""

import difflib
import zipfile
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import open_clip
import regex
import torch
from PIL.Image import Image

from mumu_scoring.captions.image_text_model import ImageTextModel, TextBatch, local_copy, unavailable
from mumu_scoring.captions.prefix_tree import encode_causal_texts
from mumu_scoring.common.hub import has_weights
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.rules import ClipRules

_PLAIN_BATCH = 16
_SHARED_BATCH = 64
_PROBES = ("a dog", "a dog runs after two red balls.")
_OPENAI_SETTINGS = ("input_resolution", "context_length", "vocab_size")


class OpenClipModel(ImageTextModel):
    def __init__(self, network: Any, preprocess: Any, tokenizer: Any, name: str) -> None:
        super().__init__(network, name)
        self._preprocess = preprocess
        self._tokenizer = _without_special_tokens(tokenizer)

    def embed_images(self, images: Sequence[Image]) -> torch.Tensor:
        return self.network.encode_image(torch.stack(list(map(self._preprocess, images))).to(self.device))

    def text_batches(self, texts: Sequence[str], *, plain: bool) -> Iterator[TextBatch]:
        tokens = self._tokenizer(list(texts))
        if plain or not self.shares_prefixes:
            for start in range(0, len(texts), _PLAIN_BATCH):
                rows = range(len(texts))[start : start + _PLAIN_BATCH]
                yield rows, partial(self.network.encode_text, tokens[list(rows)].to(self.device))
            return
        sequences = _without_padding(tokens)
        order = sorted(range(len(texts)), key=sequences.__getitem__)
        for start in range(0, len(order), _SHARED_BATCH):
            chosen = order[start : start + _SHARED_BATCH]
            yield chosen, partial(encode_causal_texts, self.network, [sequences[row] for row in chosen])

    @cached_property
    def shares_prefixes(self) -> bool:
        """Whether the text tower is CLIP's own. A trial decides, since configurations vary in many ways."""
        if type(self.network) is not open_clip.CLIP or self.network.text_pool_type != "argmax":
            return False
        tokens = self._tokenizer(list(_PROBES))
        try:
            shared = encode_causal_texts(self.network, _without_padding(tokens))
        except (AttributeError, RuntimeError, TypeError):
            return False
        plain = self.network.encode_text(tokens.to(self.device))
        return bool((shared - plain).norm() <= 2e-5 * plain.norm())


def _without_special_tokens(tokenizer: Any) -> Any:
    """Make `<end_of_text>` in a caption plain text. As a token, it would hide the rest from the model."""
    if isinstance(tokenizer, open_clip.SimpleTokenizer):
        # The pattern is changed, and not the text, since cleaning also makes the token from `&lt;` and more.
        special = "".join(
            regex.escape(tokenizer.decoder[number]) + "|" for number in tokenizer.all_special_ids
        )
        tokenizer.pat = regex.compile(tokenizer.pat.pattern.removeprefix(special), tokenizer.pat.flags)
    elif hasattr(tokenizer, "tokenizer"):  # One of transformers.
        tokenizer.tokenizer.split_special_tokens = True
    return tokenizer


def _without_padding(tokens: torch.Tensor) -> list[list[int]]:
    """Cut each row after its first end token, which has the highest id. CLIP reads no further."""
    return [row[: end + 1] for row, end in zip(tokens.tolist(), tokens.argmax(dim=1).tolist(), strict=True)]


def load(rules: ClipRules) -> OpenClipModel:
    if rules.model.startswith(("hf-hub:", "local-dir:")):
        network, preprocess = open_clip.create_model_from_pretrained(rules.model)
        name = rules.model
    else:
        network, preprocess = _load_built_in(rules)
        name = f"{rules.model} ({Path(rules.pretrained or '').name})"
    name = f"{name}, open_clip {version('open_clip_torch')}"
    return OpenClipModel(network, preprocess, open_clip.get_tokenizer(rules.model), name)


def is_downloaded(rules: ClipRules) -> bool:
    if rules.model.startswith(("hf-hub:", "local-dir:")):
        return has_weights(rules.model.partition(":")[2], "open_clip_config.json")
    if tag := open_clip.get_pretrained_cfg(rules.model.replace("/", "-"), rules.pretrained or ""):
        return bool(_downloaded(tag))
    return bool(rules.pretrained and local_copy(rules.pretrained))


def _load_built_in(rules: ClipRules) -> tuple[Any, Any]:
    model = rules.model.replace("/", "-")
    if model not in open_clip.list_models():
        nearest = difflib.get_close_matches(model, open_clip.list_models(), n=1)
        hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
        raise unavailable(
            rules, f"open_clip has no such model.{hint} For a transformers model, set `library`."
        )
    if tag := open_clip.get_pretrained_cfg(model, rules.pretrained or ""):
        return open_clip.create_model_from_pretrained(
            model,
            _downloaded(tag) or rules.pretrained,
            # With the wrong activation, open_clip only warns.
            force_quick_gelu=tag.get("quick_gelu", False),
            **{f"image_{key}": tag[key] for key in ("mean", "std", "interpolation", "resize_mode")},
        )
    path = local_copy(rules.pretrained) if rules.pretrained else None
    if path is None or not path.is_file():
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(model))
        raise unavailable(
            rules,
            f"`pretrained` is no tag of this model ({tags}) "
            f"and no file, here or in {cache_folder() / 'models'}.",
        )
    if not _is_torchscript(path):
        return open_clip.create_model_from_pretrained(model, str(path))
    # OpenAI publishes its weights in this form, which open_clip no longer reads.
    weights = torch.jit.load(path, map_location="cpu").state_dict()
    network, _, preprocess = open_clip.create_model_and_transforms(model, force_quick_gelu=True)
    network.load_state_dict({key: value for key, value in weights.items() if key not in _OPENAI_SETTINGS})
    return network, preprocess


def _downloaded(tag: dict[str, Any]) -> str | None:
    """A tag's file in the Hugging Face cache. Given the tag itself, open_clip would ask the network first."""
    from huggingface_hub import try_to_load_from_cache
    from open_clip.constants import HF_SAFE_WEIGHTS_NAME, HF_WEIGHTS_NAME

    repository, _, own_name = tag.get("hf_hub", "").rpartition("/")
    names = (
        (Path(own_name).stem + ".safetensors", own_name)
        if own_name
        else (HF_SAFE_WEIGHTS_NAME, HF_WEIGHTS_NAME)
    )
    found = (try_to_load_from_cache(repository, name) for name in names if repository)
    return next((path for path in found if isinstance(path, str)), None)


def _is_torchscript(path: Path) -> bool:
    if path.suffix == ".safetensors" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
