r"""The `regex` package's patterns in Python's own `re`, which lacks \p{...} and reads \w and \s otherwise.

classes.json holds the characters that `regex` has in each of these, as the export found them.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

IGNORECASE = re.IGNORECASE
CLASSES_FILE = "classes.json"
CLASS = r"\\(?:p\{\w+\}|[sw])"


@cache
def _classes() -> dict[str, str]:
    return json.loads(Path(__file__).with_name(CLASSES_FILE).read_bytes())


def _spelled_out(part: re.Match[str]) -> str:
    text = f"[{part[0]}]" if part[0] in _classes() else part[0]
    return re.sub(CLASS, lambda name: _classes()[name[0]], text)


@cache
def compile(pattern: str, flags: int = 0) -> re.Pattern[str]:
    return re.compile(re.sub(rf"\[(?:\\.|[^\]])+\]|{CLASS}|\\.", _spelled_out, pattern), flags)


def finditer(pattern: str, text: str) -> Iterator[re.Match[str]]:
    return compile(pattern).finditer(text)


def fullmatch(pattern: str, text: str) -> re.Match[str] | None:
    return compile(pattern).fullmatch(text)
