"""Finds the file that an annotation names, where the user's folders differ from the publisher's."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from mumu_scoring.common.errors import MumuError


def path_parts(name: str) -> list[str]:
    """The parts of a path from any system. None of them leads out of the image folder."""
    return [part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


class ImageFolder:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise MumuError(f"{folder} is not a folder. --images names the folder that holds the images.")
        self.folder = folder.resolve()
        self._root = f"{self.folder}/"

    def absolute(self, relative: str) -> str:
        return self._root + relative

    def find(self, names: Sequence[str]) -> list[str]:
        """The files, relative to the folder, that fit the first name which any file fits."""
        paths = ["/".join(path_parts(name)) for name in names]
        for path in paths:
            if os.path.isfile(self._root + path):  # noqa: PTH113 - pathlib is slow for a million files
                return [path]
        return next(filter(None, map(self._with_same_ending, paths)), [])

    def files(self) -> Iterator[str]:
        """Every file, relative to the folder. Linked folders are followed, once each."""
        seen = set()
        for parent, folders, names in os.walk(self._root, followlinks=True):
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
            prefix = "".join(f"{part}/" for part in path_parts(parent[len(self._root) :]))
            yield from (prefix + name for name in sorted(names) if not name.startswith("."))

    def _with_same_ending(self, path: str) -> list[str]:
        """One path must end in the whole of the other: Places365 has a 00000001.jpg in every class."""
        wanted = "/" + _folded(path)
        parts = wanted.split("/")[1:]
        candidates = self._by_ending.get("/".join(parts[-2:]), [])
        if len(parts) > 1:
            candidates = candidates + self._by_ending.get("/" + parts[-1], [])
        fitting = [
            (min(len(have), len(wanted)), candidate)
            for candidate in candidates
            if (have := "/" + _folded(candidate)).endswith(wanted) or wanted.endswith(have)
        ]
        longest = max((shared for shared, _ in fitting), default=0)
        return [candidate for shared, candidate in fitting if shared == longest]

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """Files by their name, and by their parent and name. The top folder's own name is empty."""
        index: dict[str, list[str]] = {}
        for path in self.files():
            parent, name = ("/" + _folded(path)).split("/")[-2:]
            index.setdefault(name, []).append(path)
            index.setdefault(f"{parent}/{name}", []).append(path)
        return index
