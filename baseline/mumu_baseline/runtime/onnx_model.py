"""An exported model in ONNX Runtime. It answers the predictor's calls as a torch model does.

A graph takes one image or one answer at a time. That needs no padding, and no answer depends on another.
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers

from .generation import Generator, Prompts
from .settings import GRAPHS_FILE, Settings
from .tokens import Tokens

GRAPHS_FORMAT = 1
TOKENIZER_FILE = "tokenizer.json"
TEXT_ENCODER_FILE = "reader.onnx"
DECODER_FILE = "writer.onnx"
TAGS_OUTPUT = "tag.tags"
BOX_OUTPUTS = "box.boxes", "box.scores", "box.names"
NEXT = "next_"
"""The decoder's output `next_NAME` is its input `NAME` in the following step."""

Arrays = dict[str, np.ndarray]


def image_graph_file(size: int) -> str:
    return f"image_{size}.onnx"


def _threads() -> int:
    """As torch chooses. With 0, ONNX Runtime takes every core, whichever the process may use."""
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(chosen)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if allowed == os.cpu_count() else allowed


class Graph:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _threads()
        # One graph's idle threads must not spin while the next graph runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Convolutions' 8-bit kernels are then restored once, and not in every run.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]

    def empty_inputs(self) -> Arrays:
        """Each float input, with a length of 0 where the length may vary."""
        return {
            node.name: np.zeros([side if isinstance(side, int) else 0 for side in node.shape], np.float32)
            for node in self._session.get_inputs()
            if node.type == "tensor(float)"
        }

    def run(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))


class Tokenizer:
    """A tokenizer.json, with the calls of a transformers tokenizer that `Tokens` makes."""

    def __init__(self, path: Path, special_ids: Sequence[int]) -> None:
        self._backend = tokenizers.Tokenizer.from_file(str(path))
        self._backend.no_padding()
        self._backend.no_truncation()
        self.all_special_ids = special_ids
        self.added_tokens_decoder = self._backend.get_added_tokens_decoder()
        self.convert_tokens_to_ids = self._backend.token_to_id

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def encode(self, text: str, *, add_special_tokens: bool, split_special_tokens: bool) -> list[int]:
        self._backend.encode_special_tokens = split_special_tokens
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: list[int], **_options: bool) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)


class OnnxModel(Generator):
    """One graph holds the image encoder and both heads, so an image's features are that graph's outputs."""

    inference_mode = nullcontext

    def __init__(self, folder: Path, settings: Settings) -> None:
        description = json.loads((folder / GRAPHS_FILE).read_bytes())
        if (version := description["format_version"]) > GRAPHS_FORMAT:
            raise ValueError(f"{folder} has format version {version}, which is newer than this code.")
        self._language = language = description["language"]
        tokenizer = Tokenizer(folder / TOKENIZER_FILE, language["special_tokens"])
        self.tokens = Tokens(tokenizer, language["logits"], language["end_token"], language["answer_prefix"])
        self.settings, self.prompts = settings, Prompts(**language["prompts"])
        self.max_new_tokens = language["longest_answer"]
        self._folder, size = folder, settings.architecture.image_size
        self._image_graphs = {size: Graph(folder / image_graph_file(size))}
        self._text_encoder = Graph(folder / TEXT_ENCODER_FILE) if language["has_reader"] else None
        self._decoder = Graph(folder / DECODER_FILE)
        self._empty_cache = self._decoder.empty_inputs()

    def encode(self, pixels: np.ndarray) -> list[Arrays]:
        size = pixels.shape[-1]
        # Shapes are fixed, so the size that GFLOPs are counted on has its own graph over the same weights.
        if size not in self._image_graphs:
            self._image_graphs[size] = Graph(self._folder / image_graph_file(size))
        return [
            self._image_graphs[size].run({"pixels": np.ascontiguousarray(image[None])}) for image in pixels
        ]

    def predict_tags(self, features: Sequence[Arrays]) -> list[list[float]]:
        return [outputs[TAGS_OUTPUT][0].tolist() for outputs in features]

    def predict_boxes(self, features: Sequence[Arrays]) -> list[list[list]]:
        return [[outputs[name][0].tolist() for name in BOX_OUTPUTS] for outputs in features]

    def prefill(self, features: Sequence[Arrays]) -> list[Arrays]:
        images = [{"image": outputs["image"]} for outputs in features]
        return images if self._text_encoder else [self.decode(image, [])[1] for image in images]

    def start_decoding(self, prefills: Sequence[Arrays], prompts: Sequence[list[int]]) -> "_Decoder":
        language, steps = self._language, []
        for state, prompt in zip(prefills, prompts, strict=True):
            turn = language["before_prompt"] + prompt[: language["longest_prompt"]] + language["after_prompt"]
            if self._text_encoder:
                state = self._text_encoder.run({**state, "tokens": np.array([turn], np.int64)})
                turn = language["before_answer"]
            steps.append(self.decode(state, turn))
        return _Decoder(self, steps)

    def decode(self, state: Arrays, tokens: Sequence[int]) -> tuple[np.ndarray, Arrays]:
        """The logits after these tokens, and the key-value cache for the next step."""
        outputs = self._decoder.run({**self._empty_cache, **state, "tokens": np.array([tokens], np.int64)})
        logits = outputs.pop("logits")
        kept = state if self._text_encoder else {}
        return logits, kept | {name.removeprefix(NEXT): value for name, value in outputs.items()}


class _Decoder:
    def __init__(self, model: OnnxModel, steps: Sequence[tuple[np.ndarray, Arrays]]) -> None:
        self._model = model
        self._store(steps)

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        pairs = zip(rows, tokens, strict=True)
        self._store([self._model.decode(self._states[row], [token]) for row, token in pairs])

    def _store(self, steps: Sequence[tuple[np.ndarray, Arrays]]) -> None:
        self.logits = np.concatenate([logits for logits, _ in steps])
        self._states = [state for _, state in steps]
