"""A transformers model in this process: a vision-language model, or a text-only one for MMLU-Pro."""

import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mumu_scoring.common.errors import MumuError, require
from mumu_tracks.benchmarks.thinking import OPENING, marks_thinking, without_thinking
from mumu_tracks.context import ModelInfo
from mumu_tracks.datasets.loading import digest_files
from mumu_tracks.messages import Generation, Prompt, Reply, RequestFailed, ToolCall

_TOKEN_BREAKER = "<|mumu_break|>"
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


class TransformersModel:
    """`name` is a folder or a Hugging Face id. Weights load at the first question. No remote code runs."""

    workers = 1

    def __init__(
        self, name: str, *, device: str | None = None, processor_args: Mapping[str, Any] | None = None
    ) -> None:
        self._torch, self._transformers = require("torch", "baseline"), require("transformers", "baseline")
        self._name, self._device = name, self._find_device(device)
        config = self._load("AutoConfig")
        self._sees_images = type(config) in self._transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        reader = "AutoProcessor" if self._sees_images else "AutoTokenizer"
        self._processor = self._load(reader, **(processor_args or {}))
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._template = getattr(self._processor, "chat_template", None)
        if self._sees_images and not self._template:
            raise MumuError(f"{name} has no chat template. Ask a run of the baseline with --run instead.")
        self.calls_tools = "tools" in str(self._template)
        on_cpu = self._device.type == "cpu"
        self._dtype = "float32" if on_cpu else "auto"
        details = {
            "weights": weights_digest(Path(name)) if Path(name).is_dir() else _cached_revision(name),
            "dtype": self._dtype,
        }
        self.info = ModelInfo(
            name,
            "transformers",
            details | ({"processor_args": dict(processor_args)} if processor_args else {}),
        )

    def ask(self, prompt: Prompt, generation: Generation) -> Reply:
        inputs = self._encode(prompt).to(self._device)
        model = self._model
        if "pixel_values" in inputs:
            inputs = inputs.to(model.dtype)
        options: dict[str, Any] = {"do_sample": bool(generation.temperature)}
        if generation.temperature:
            options["temperature"] = generation.temperature
            if generation.seed is not None:
                # A seed for each question, so that a resumed run equals an unbroken one.
                self._torch.manual_seed(generation.seed + zlib.crc32(ascii(prompt.text).encode()))
        if prompt.stop:
            options |= {"stop_strings": list(prompt.stop), "tokenizer": self._tokenizer}
        try:
            with self._torch.inference_mode():
                output = model.generate(**inputs, max_new_tokens=generation.max_tokens, **options)[0]
        except (RuntimeError, IndexError, ValueError) as error:
            raise RequestFailed(f"{type(error).__name__}: {error}") from error
        new_tokens = output if model.config.is_encoder_decoder else output[inputs["input_ids"].shape[1] :]
        text = cut_at_stop(self._decode(new_tokens.tolist()), prompt)
        # Some chat templates open the thinking. The stored reply must show that, in case it never ends.
        ending = self._tokenizer.decode(inputs["input_ids"][0, -8:]).rstrip()
        text = next((mark[0] for mark in OPENING.finditer(ending) if mark.end() == len(ending)), "") + text
        calls = written_tool_calls(without_thinking(Reply(text)).text) if prompt.tools else ()
        return Reply(text, calls, truncated=len(new_tokens) >= (generation.max_tokens or 0))

    @functools.cached_property
    def _model(self) -> Any:
        kind = "AutoModelForImageTextToText" if self._sees_images else "AutoModelForCausalLM"
        model, report = self._load(kind, dtype=self._dtype, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            prefixed = (key for key in sorted(report["unexpected_keys"]) if key.endswith(f".{missing[-1]}"))
            prefix = next(prefixed, "").removesuffix(missing[-1])
            raise MumuError(
                f"{self._name} lacks {len(missing):,} weights, such as {missing[-1]}, which would be random. "
                + (
                    f'Its keys start with "{prefix}". Save the model without its wrapper.'
                    if prefix
                    else "Copy it again."
                )
            )
        return model.to(self._device).eval()

    def _decode(self, tokens: list[int]) -> str:
        """Without special tokens, but for those that mark the thinking."""
        added = self._tokenizer.added_tokens_decoder.items()
        hidden = {number for number, token in added if token.special} | set(self._tokenizer.all_special_ids)
        hidden -= {number for number, token in added if marks_thinking(token.content)}
        return self._tokenizer.decode([token for token in tokens if token not in hidden])

    @functools.cached_property
    def _inside_special_tokens(self) -> re.Pattern[str]:
        """Matches the first character of each token that the chat template or the processor acts on."""
        added = self._tokenizer.added_tokens_decoder.values()
        names = [token.content for token in added if token.special or token.content.startswith(("<", "["))]
        names.append(_TOKEN_BREAKER)
        return re.compile(f"(?={'|'.join(re.escape(name) for name in names if len(name) > 1)}).")

    def _encode(self, prompt: Prompt) -> Any:
        """Tokenize a prompt. Special tokens in it stay text: a marker splits each, and is then removed."""
        special = self._inside_special_tokens
        if not special.search(prompt.text):
            return self._apply_template(prompt)
        self._tokenizer.add_tokens([_TOKEN_BREAKER], special_tokens=True)
        parts = [special.sub(rf"\g<0>{_TOKEN_BREAKER}", p) if isinstance(p, str) else p for p in prompt.parts]
        inputs = self._apply_template(dataclasses.replace(prompt, parts=tuple(parts)))
        kept = inputs["input_ids"] != self._tokenizer.convert_tokens_to_ids(_TOKEN_BREAKER)
        for name, values in list(inputs.items()):
            if not name.startswith("pixel") and getattr(values, "shape", ())[:2] == kept.shape:
                inputs[name] = values[:, kept[0]]
        return inputs

    def _apply_template(self, prompt: Prompt) -> Any:
        content: str | list[dict[str, Any]] = prompt.text
        if self._sees_images:
            content = [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else {"type": "image", "image": part.image()}
                for part in prompt.parts
            ]
        elif not all(isinstance(part, str) for part in prompt.parts):
            raise MumuError(f"{self._name} takes no images, so MMLU-Pro is the only track it can answer.")
        if not self._template:
            return self._tokenizer(prompt.text, return_tensors="pt")
        try:
            return self._processor.apply_chat_template(
                [{"role": "user", "content": content}],
                **({"tools": list(prompt.tools)} if prompt.tools else {}),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        except ValueError as error:
            raise RequestFailed(f"the processor refused the question: {error}") from error

    def _load(self, kind: str, **options: Any) -> Any:
        try:
            loader = getattr(self._transformers, kind)
            return loader.from_pretrained(self._name, trust_remote_code=False, **options)
        except (OSError, ValueError, ImportError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise MumuError(
                f"Cannot load {self._name} with transformers: {reason}.\n"
                "  For a model behind a server add --api-url. For a run of the baseline use --run."
            ) from error

    def _find_device(self, name: str | None) -> Any:
        try:
            device = self._torch.device(name or ("cuda" if self._torch.cuda.is_available() else "cpu"))
            self._torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise MumuError(f'The device "{name}" cannot be used here. Try --device cpu.') from error
        return device


def weights_digest(folder: Path) -> str:
    """A checksum of the weight files, to notice new weights under an old name."""
    return digest_files([file for file in sorted(folder.rglob("*")) if file.suffix in _WEIGHT_SUFFIXES])


def _cached_revision(name: str) -> str | None:
    config = require("huggingface_hub", "qa").try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def cut_at_stop(text: str, prompt: Prompt) -> str:
    for stop in prompt.stop:
        text = text.partition(stop)[0]
    return text.strip()


def written_tool_calls(text: str) -> tuple[ToolCall, ...]:
    """Calls in the JSON form that chat templates teach. With a server, the server finds them."""
    calls = []
    for start in re.finditer(r'\{\s*"(?:name|arguments|parameters)"', text):
        try:
            value, _ = json.JSONDecoder().raw_decode(text, start.start())
        except ValueError:
            continue
        if isinstance(value.get("name"), str):
            calls.append(ToolCall(value["name"], value.get("arguments", value.get("parameters"))))
    return tuple(calls)
