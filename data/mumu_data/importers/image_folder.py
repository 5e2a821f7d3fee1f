"""Finds the file that an annotation names, where the user's folders differ from the publisher's."""

import logging
import os
import re
import shutil
import tarfile
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import walk_files
from mumu_scoring.common.images import IMAGE_SUFFIXES
from mumu_scoring.common.progress import Progress

_log = logging.getLogger(__name__)
_LOCAL_FILES = re.compile(r"local-files/?\?d=([^&]*)")
_UPLOAD_PREFIX = re.compile(r"(?:^|(?<=/))[0-9a-f]{8}(-|__)(?=[^/]+$)")
_PART_OF_A_SET = re.compile(r"(?<![a-z])(train|val|test)")


def path_parts(name: str) -> list[str]:
    """The parts of a path from any system. None of them leads out of the image folder."""
    return [part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".", "..")]


def is_image(name: str) -> bool:
    return f".{name.rpartition('.')[2].lower()}" in IMAGE_SUFFIXES


def behind_url(name: str) -> list[str]:
    """What a file may be called that a labelling tool names by a URL, such as Label Studio's."""
    local = _LOCAL_FILES.search(name)
    path = "/".join(path_parts(unquote(local[1] if local else name.partition("?")[0])))
    return [path, path.replace("+", " "), _UPLOAD_PREFIX.sub("", path)]


def folded(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


class ImageFolder:
    def __init__(self, folder: Path, option: str = "--images") -> None:
        if not folder.is_dir():
            raise MumuError(
                f"{folder} is not a folder. {option} names the folder that holds the {option[2:]}."
            )
        self.given = Path(os.path.abspath(folder))  # noqa: PTH100 - links stay, to find the labels beside it
        self.folder = folder.resolve()
        self._root = f"{self.folder}/"
        self._warned_of_folders = False

    def unpack_shards(self, target: Path, progress: Progress) -> bool:
        """If the folder has .tar files and no images, unpack them to `target` and stand for that folder."""
        if any(map(is_image, self.files())):
            return False
        shards = [file for file in self.files() if file.lower().endswith(".tar")]
        for done, shard in enumerate(shards):
            progress("Unpacking shards", done, len(shards))
            try:
                with tarfile.open(self.absolute(shard)) as archive:
                    for member in archive:
                        if member.isfile() and (content := archive.extractfile(member)):
                            path = target.joinpath(shard[:-4], *path_parts(member.name.replace(":", "_")))
                            path.parent.mkdir(parents=True, exist_ok=True)
                            with path.open("wb") as file:
                                shutil.copyfileobj(content, file)
            except tarfile.TarError as error:
                raise MumuError(
                    f"The shard {self.absolute(shard)} is damaged or unfinished: {error}."
                ) from error
        if shards:
            target.mkdir(exist_ok=True)
            self.folder, self._root = target, f"{target}/"
        return bool(shards)

    def absolute(self, relative: str) -> str:
        return self._root + relative

    def find(self, names: Sequence[str]) -> list[str]:
        """The files, relative to the folder, that fit the first name which any file fits."""
        paths = ["/".join(path_parts(name)) for name in names]
        for path in paths:
            if os.path.isfile(self._root + path):  # noqa: PTH113 - pathlib is slow for a million files
                return [path]
        paths = list(dict.fromkeys([*paths, *(path for name in names for path in behind_url(name))]))
        searches = self._with_same_ending, self._with_any_suffix, self._in_a_moved_folder
        return next((files for search in searches for path in paths if (files := search(path))), [])

    def files(self) -> Iterator[str]:
        return walk_files(self.folder)

    def _with_any_suffix(self, path: str) -> list[str]:
        suffixes = () if is_image(path) else sorted(IMAGE_SUFFIXES)
        return [file for suffix in suffixes for file in self._with_same_ending(path + suffix)]

    def _in_a_moved_folder(self, path: str) -> list[str]:
        """The one file with this name and parent folder, unless the paths name different splits."""
        *folders, name = folded(path).split("/")
        files = self._by_ending.get(name, [])
        if not folders or len(files) != 1 or files != self._by_ending.get(f"{folders[-1]}/{name}"):
            return []
        parts = [set(_PART_OF_A_SET.findall(folded(file.rpartition("/")[0]))) for file in (path, files[0])]
        if all(parts) and parts[0] != parts[1]:
            return []
        if not self._warned_of_folders:
            _log.warning("The labels name other folders, so %s is taken for %s, and so on.", files[0], path)
            self._warned_of_folders = True
        return files

    def _with_same_ending(self, path: str) -> list[str]:
        """The files whose path ends in `path`, or that `path` ends in. A shared file name is not enough."""
        wanted = "/" + folded(path)
        parts = wanted.split("/")[1:]
        candidates = self._by_ending.get("/".join(parts[-2:]), [])
        if len(parts) > 1:
            candidates = candidates + self._by_ending.get("/" + parts[-1], [])
        fitting = [
            (min(len(have), len(wanted)), candidate)
            for candidate in candidates
            if (have := "/" + folded(candidate)).endswith(wanted) or wanted.endswith(have)
        ]
        longest = max((shared for shared, _ in fitting), default=0)
        return [candidate for shared, candidate in fitting if shared == longest]

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """Files by their name, and by their parent and name. The top folder's own name is empty."""
        index: dict[str, list[str]] = {}
        for path in self.files():
            parent, name = ("/" + folded(path)).split("/")[-2:]
            index.setdefault(name, []).append(path)
            index.setdefault(f"{parent}/{name}", []).append(path)
        return index
