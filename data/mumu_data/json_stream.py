"""Reads the arrays of a JSON file of any size in one pass, an item at a time.

ijson takes 2 to 4 times as long for COCO's three arrays, and refuses a whole file for one NaN in a box.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.textfiles import open_text

_CHUNK = 1 << 20
_MAX_ITEM_SIZE = 1 << 26
_LONGEST_NUMBER = 64
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


def stream_items(path: Path, progress: Progress = no_progress) -> Iterator[tuple[str, Any]]:
    """Yield (key, item) for the items of each array in the top object. A top array has the key ""."""
    with open_text(path) as text:
        reader = _Reader(path, text, progress)
        if reader.peek() == "[":
            yield from reader.array("")
        else:
            for _ in reader.members("{", "}"):
                key = reader.value()
                reader.take(":")
                if reader.peek() == "[":
                    yield from reader.array(key)
                else:
                    reader.value()
        if reader.peek():
            raise reader.error("more text follows the end; is it JSON Lines, or two files joined?")


class _Reader:
    """Walks the outer punctuation, and hands each item to the standard library's decoder."""

    def __init__(self, path: Path, text: TextIO, progress: Progress) -> None:
        self._path, self._text, self._progress = path, text, progress
        self._megabytes = path.stat().st_size >> 20
        self._decode = json.JSONDecoder().raw_decode
        self._buffer = ""
        self._at = 0
        self._passed = 0

    def array(self, key: str) -> Iterator[tuple[str, Any]]:
        for _ in self.members("[", "]"):
            yield key, self.value()

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each member, for the caller to read it."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take("," + closing) == ",":
            yield

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._refill():
                return ""
        self._at = match.start()
        return match[0]

    def take(self, allowed: str) -> str:
        character = self.peek()
        if not character or character not in allowed:
            raise self.error(f"expected {' or '.join(allowed)}" if character else "it ends too early")
        self._at += 1
        return character

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                # The item may only be cut off by the end of the buffer.
                if len(self._buffer) - self._at < _MAX_ITEM_SIZE and self._refill():
                    continue
                self._at = getattr(error, "pos", self._at)
                raise self.error(f"{getattr(error, 'msg', error)}; is the file incomplete?") from error
            if end + _LONGEST_NUMBER < len(self._buffer) or not self._refill():
                self._at = end
                return value

    def error(self, problem: str) -> MumuError:
        near = " ".join(self._buffer[max(self._at - 20, 0) : self._at + 20].split())
        place = f"character {self._passed + self._at:,}, near {near!r}"
        return MumuError(f"{self._path} is not valid JSON at {place}: {problem}")

    def _refill(self) -> bool:
        if more := self._text.read(max(_CHUNK, len(self._buffer) - self._at)):
            self._passed += self._at
            self._buffer, self._at = self._buffer[self._at :] + more, 0
            self._progress(f"Reading {self._path.name} (MB)", self._passed >> 20, self._megabytes)
        return bool(more)
