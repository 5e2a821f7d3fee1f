"""The language model as graphs, with a key-value cache.

A graph takes one answer at a time. That needs no padding, and no answer can depend on another.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..generation.tokens import Tokens
from .graphs import Arrays, Graph
from .tokenizer import Tokenizer

TOKENIZER_FILE = "tokenizer.json"
READER_FILE = "reader.onnx"
WRITER_FILE = "writer.onnx"
NEXT = "next_"
"""The writer's output `next_NAME` is its input `NAME` in the following step."""


class OnnxBackbone:
    def __init__(self, folder: Path, language: Mapping[str, Any]) -> None:
        self.prompts = SimpleNamespace(**language["prompts"])
        self.longest_answer: int = language["longest_answer"]
        tokenizer = Tokenizer(folder / TOKENIZER_FILE, language["special_tokens"])
        self.tokens = Tokens(tokenizer, language["logits"], language["end_token"], language["answer_prefix"])
        self._language = language
        self._reader = Graph(folder / READER_FILE) if language["has_reader"] else None
        self._writer = Graph(folder / WRITER_FILE)
        self._empty = self._writer.empty_inputs()

    def prefill(self, image_tokens: np.ndarray) -> list[Arrays]:
        images = [{"image": tokens[None]} for tokens in image_tokens]
        return images if self._reader else [self.write(image, [])[1] for image in images]

    def start(self, prefills: Sequence[Arrays], prompts: Sequence[list[int]]) -> "OnnxDecoder":
        language, steps = self._language, []
        for state, prompt in zip(prefills, prompts, strict=True):
            turn = language["before_prompt"] + prompt[: language["longest_prompt"]] + language["after_prompt"]
            if self._reader:
                read = self._reader.run({**state, "tokens": np.array([turn], np.int64)})
                state, turn = read, language["before_answer"]
            steps.append(self.write(state, turn))
        return OnnxDecoder(self, steps)

    def write(self, state: Arrays, tokens: Sequence[int]) -> tuple[np.ndarray, Arrays]:
        """The logits after these tokens, and the state to go on from."""
        outputs = self._writer.run({**self._empty, **state, "tokens": np.array([tokens], np.int64)})
        logits = outputs.pop("logits")
        kept = state if self._reader else {}
        return logits, kept | {name.removeprefix(NEXT): value for name, value in outputs.items()}


class OnnxDecoder:
    def __init__(self, backbone: OnnxBackbone, steps: Sequence[tuple[np.ndarray, Arrays]]) -> None:
        self._backbone = backbone
        self._take(steps)

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        pairs = zip(rows, tokens, strict=True)
        self._take([self._backbone.write(self._states[row], [token]) for row, token in pairs])

    def _take(self, steps: Sequence[tuple[np.ndarray, Arrays]]) -> None:
        self.logits = np.concatenate([logits for logits, _ in steps])
        self._states = [state for _, state in steps]
