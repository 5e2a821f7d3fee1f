"""Every random choice of a cut. What concerns the tests is keyed, so that nobody can repeat it."""

import glob
import hashlib
import logging
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from mumu_data.challenge import SECRET_SPLITS
from mumu_scoring.common.atomic import PARTIAL_SUFFIX, atomic_file, remove
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.git import exclude_from_git
from mumu_scoring.common.lock import LOCK_SUFFIX, locked
from mumu_scoring.common.textfiles import read_text

_MIN_KEY_LENGTH = 32
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draws:
    seed: int
    key: bytes = field(repr=False)

    def draw(self, split: str, purpose: str, item: bytes) -> bytes:
        """Eight random bytes that depend on the arguments alone, not on what was drawn before."""
        secret = self.key if split in SECRET_SPLITS else b""
        return hashlib.blake2b(
            f"{self.seed}/{split}/{purpose}/".encode() + item, digest_size=8, key=secret
        ).digest()


def load_key(path: Path, challenge_folder: Path) -> bytes:
    """Read the secret key, or make one if the file is not there."""
    if path.resolve().is_relative_to(challenge_folder.resolve()):
        raise MumuError(
            f"The key {path} would lie inside the challenge, and could ship with it. Keep it elsewhere."
        )
    if not path.exists() or not path.stat().st_size:
        _make_key(path)
    exclude_from_git(path)
    text = read_text(path).strip()
    if len(text) < _MIN_KEY_LENGTH:
        raise MumuError(
            f"The key in {path} has under {_MIN_KEY_LENGTH} characters, so it could be guessed. "
            "Name a file that does not exist, and a random key is written there."
        )
    return hashlib.sha256(text.encode()).digest()


def _make_key(path: Path) -> None:
    with locked(path.with_name(f".{path.name}{LOCK_SUFFIX}"), path, wait_s=10):
        if path.exists() and path.stat().st_size:
            return  # Another cut made it meanwhile.
        for leftover in path.parent.glob(f".{glob.escape(path.name)}{PARTIAL_SUFFIX}"):
            remove(leftover)
        with atomic_file(path, private=True) as scratch:
            scratch.write_text(secrets.token_hex(32) + "\n", encoding="utf-8")
    _log.info("Made the secret key %s. Back it up, and never publish it: it repeats the tests.", path)
