"""A tokenizer.json, with the calls of a transformers tokenizer that `Tokens` makes."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers


class Tokenizer:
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
