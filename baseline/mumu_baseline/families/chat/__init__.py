"""Chat models that put one square image's features among the words of a causal language model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from mumu_baseline.config import ModelConfig
from mumu_baseline.families.checkpoints import Checkpoint, first_line
from mumu_baseline.families.loading import common_facts, grid_facts
from mumu_baseline.families.locations import add_location_tokens
from mumu_baseline.families.spec import Base, Example, Family, Part
from mumu_baseline.runtime.backbones.chat import TILED_MODEL_TYPES, ChatBackbone, embed_pixels
from mumu_baseline.runtime.settings import Architecture
from mumu_scoring.common.errors import MumuError

_PROMPT_MARK, _ANSWER_MARK = "PROMPTMARK", "ANSWERMARK"


class Chat(Family):
    def recognise(self, config: dict[str, Any]) -> bool:
        kind = config.get("model_type")
        has_decoder_only = not config.get("is_encoder_decoder") and kind != "florence2"
        return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and has_decoder_only

    def load(self, checkpoint: Checkpoint, model: ModelConfig, prepared: Path) -> Base:
        network = checkpoint.load_network(AutoModelForImageTextToText, attn_implementation="sdpa")
        processor = checkpoint.load(AutoProcessor)
        if "<loc_0>" not in processor.tokenizer.get_added_vocab():
            add_location_tokens(network, processor.tokenizer, model.location_bins)
        base = Base(network, processor, _architecture(checkpoint.name, network, processor, model))
        if network.config.model_type not in TILED_MODEL_TYPES:
            check_chat_model(checkpoint.name, base)
        return base

    def answer_logits(
        self, backbone: ChatBackbone, image_tokens: Tensor, examples: Sequence[Example]
    ) -> Tensor:
        return causal_answer_logits(backbone, image_tokens, examples)

    def answer(self, backbone: ChatBackbone, processor: Any, parts: Sequence[Part], limit: int) -> str:
        tokens = backbone.tokens
        content = [
            {"type": "text", "text": _as_plain_text(part, tokens.tokenizer)}
            if isinstance(part, str)
            else {"type": "image"}
            for part in parts
        ]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [part for part in parts if not isinstance(part, str)]
        pictures = {"images": [images], **one_tile(backbone.network)} if images else {}
        inputs = processor(text=[text], return_tensors="pt", **pictures).to(backbone.device, backbone.dtype)
        written = backbone.network.generate(
            **inputs,
            max_new_tokens=limit,
            do_sample=False,
            eos_token_id=tokens.end,
            suppress_tokens=list(range(tokens.locations.start, tokens.locations.stop)),
        )[0, inputs["input_ids"].shape[1] :]
        return tokens.decode([token for token in written.tolist() if tokens.is_text[token]])


def _as_plain_text(text: str, tokenizer: Any) -> str:
    """The template's special tokens must stay special, so those in a question are broken by a word joiner."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and len(token.content) > 1:
            text = text.replace(token.content, f"{token.content[0]}\u2060{token.content[1:]}")
    return text


def causal_answer_logits(backbone: ChatBackbone, image_tokens: Tensor, examples: Sequence[Example]) -> Tensor:
    # One row holds an image and all its examples. Each sees the image and itself, as if it stood alone.
    images = sorted({example.image for example in examples})
    opening = backbone.opening(image_tokens[backbone.upload(images)])
    start = opening.shape[1]
    rows: dict[int, list[tuple[int, int, int, bool]]] = {image: [] for image in images}
    for number, (image, prompt, answer) in enumerate(examples, start=1):
        turn = backbone.turn(prompt)
        for offset, token in enumerate([*turn, *answer[:-1]]):
            rows[image].append((token, number, start + offset, offset >= len(turn) - 1))
    longest = max(map(len, rows.values()))
    shared = [(0, 0, position, False) for position in range(start)]
    padded = [[*shared, *row, *[(0, -1, 0, False)] * (longest - len(row))] for row in rows.values()]
    table = torch.tensor(padded)
    tokens, owners, positions, _ = backbone.upload(table).unbind(-1)
    visible = ((owners[:, :, None] == owners[:, None, :]) | (owners[:, None, :] == 0)).tril()
    hidden = backbone.language_model(
        inputs_embeds=torch.cat([opening, backbone.embed(tokens[:, start:])], dim=1),
        attention_mask=visible[:, None],
        position_ids=positions,
        use_cache=False,
    )
    return backbone.logits(hidden[backbone.upload(table[..., -1].nonzero()).unbind(1)])


def one_tile(network: Any) -> dict[str, Any]:
    """The processor's arguments that keep it from cutting an image into several."""
    return {"do_image_splitting": False} if network.config.model_type in TILED_MODEL_TYPES else {}


def _probe(network: Any, processor: Any, *, answered: bool) -> Any:
    """The processor's own inputs for a grey image and a marked prompt."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PROMPT_MARK}]}]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": _ANSWER_MARK}]}] * answered
    text = processor.apply_chat_template(chat, add_generation_prompt=not answered)
    image = Image.new("RGB", (64, 64), (90, 120, 150))
    return processor(text=[text], images=[[image]], return_tensors="pt", **one_tile(network))


def _unsupported(name: str, reason: str) -> MumuError:
    return MumuError(
        f"{name} cannot be a backbone: {reason}. A chat model must put one square image's features "
        "among the words of a causal language model, as SmolVLM and LLaVA do."
    )


def _architecture(name: str, network: Any, processor: Any, model: ModelConfig) -> Architecture:
    tokenizer, config = processor.tokenizer, network.config
    try:
        asked, answered = (
            _probe(network, processor, answered=flag)["input_ids"][0].tolist() for flag in (False, True)
        )
        places = [place for place, token in enumerate(asked) if token == config.image_token_id]
        before, after = tokenizer.decode(asked[: places[0]]), tokenizer.decode(asked[places[-1] + 1 :])
        between, closing = after.split(_PROMPT_MARK)
        own_size = config.vision_config.image_size
        tiled = config.model_type in TILED_MODEL_TYPES
        step = config.vision_config.patch_size * config.scale_factor if tiled else own_size
    except Exception as error:  # Each processor has its own ways to refuse.
        raise _unsupported(name, first_line(error)) from error
    ending = tokenizer.decode(answered).split(_ANSWER_MARK)[-1].strip()
    end_token = next(
        (token for token in tokenizer.get_added_vocab() if ending.startswith(token)), tokenizer.eos_token
    )
    facts = common_facts(processor.image_processor, model, own_size, step)
    facts |= grid_facts(network, partial(embed_pixels, network), step)
    facts["smooth_positions"] = model.smooth_positions and tiled
    facts["feature_width"] = network.get_input_embeddings().embedding_dim
    return Architecture(family="chat", chat_template=(before, between, closing), end_token=end_token, **facts)


@torch.no_grad()
def check_chat_model(name: str, base: Base) -> None:
    """Refuse a model whose own forward pass differs from ours, as with tiling or 2-D positions."""
    backbone = ChatBackbone(base.network, base.processor.tokenizer, base.architecture)
    inputs = _probe(base.network, base.processor, answered=False)
    try:
        prefills = backbone.prefill(backbone.embed_pixels(inputs["pixel_values"].flatten(0, -4)))
        ours = backbone.start(list(prefills), [backbone.tokens.encode(_PROMPT_MARK)]).logits[0]
        agrees = torch.allclose(ours, base.network(**inputs).logits[0, -1], atol=1e-2)
    except Exception as error:
        raise _unsupported(name, first_line(error)) from error
    if not agrees:
        raise _unsupported(name, "it combines image and text in a way of its own")


FAMILY = Chat()
