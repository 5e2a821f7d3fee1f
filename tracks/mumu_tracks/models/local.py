"""A transformers model in this process: a vision-language model, or a text-only one for MMLU-Pro."""

import functools
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mumu_scoring.common.errors import MumuError, require
from mumu_tracks.context import ModelInfo
from mumu_tracks.data import digest_files
from mumu_tracks.messages import Generation, Prompt, Reply, RequestFailed, ToolCall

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
        options: dict[str, Any] = {"do_sample": generation.temperature > 0}
        if generation.temperature > 0:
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
        text = cut_at_stop(self._tokenizer.decode(new_tokens, skip_special_tokens=True), prompt)
        calls = written_tool_calls(text) if prompt.tools else ()
        return Reply(text, calls, truncated=len(new_tokens) >= (generation.max_tokens or 0))

    @functools.cached_property
    def _model(self) -> Any:
        kind = "AutoModelForImageTextToText" if self._sees_images else "AutoModelForCausalLM"
        return self._load(kind, dtype=self._dtype).to(self._device).eval()

    def _encode(self, prompt: Prompt) -> Any:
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
        except (OSError, ValueError, ImportError) as error:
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
    """Tells weights that were trained again under the same name from those that a run began with."""
    return digest_files(file for file in sorted(folder.rglob("*")) if file.suffix in _WEIGHT_SUFFIXES)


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
