"""Text, JSON, JSON Lines and YAML files as people save them: with a byte-order mark, in UTF-16, with CRLF."""

import codecs
import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

import msgspec
import yaml

from mumu_scoring.common.errors import MumuError

T = TypeVar("T")

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(head: bytes) -> str:
    """Name the encoding of a file from its first four bytes."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 2 and (head[0] == 0) != (head[1] == 0):
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file whose lines end in LF, CRLF or CR. U+2028 and its kin stay inside their line."""
    try:
        with path.open("rb") as raw:
            encoding = detect_encoding(raw.read(4))
        text = path.open(encoding=encoding)
    except OSError as error:
        raise MumuError(f"Cannot read {path}: {error.strerror}.") from error
    with text:
        try:
            yield text
        except UnicodeDecodeError as error:
            raise MumuError(
                f"{path} is not valid {error.encoding.upper()} text. Save it as UTF-8."
            ) from error


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} is repeated")
    return mapping


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise MumuError(f"{path} is not valid JSON: {error}.") from error


def read_json_lines(path: Path, row_type: type[T], *, strict: bool = True) -> Iterator[tuple[int, T]]:
    """Yield each line's number and its value as a `row_type`. Blank lines are passed over.

    Without `strict`, 640.0 and "640" are the integer 640, and 1 is true.
    """
    decoder = msgspec.json.Decoder(row_type, strict=strict)
    with open_text(path) as text:
        for number, line in enumerate(text, start=1):
            # Files joined with `cat` keep each part's byte-order mark.
            if content := line.lstrip("\ufeff").strip():
                try:
                    row = decoder.decode(content)
                    _refuse_repeated_keys(content)
                except (msgspec.DecodeError, ValueError, RecursionError) as error:
                    raise MumuError(f"{path}, line {number}: {_explain(error, row_type)}.") from error
                yield number, row


def _refuse_repeated_keys(text: str) -> None:
    """msgspec keeps the last of a repeated key. Then writing its result back gives fewer colons."""
    if "\\u003" in text or msgspec.json.encode(msgspec.json.decode(text)).count(b":") != text.count(":"):
        json.loads(text, object_pairs_hook=_without_repeats)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 5e-4 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MumuError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise MumuError(f"{path} is not valid YAML: {error}.") from error


def convert(value: Any, target: type[T], source: object) -> T:
    """Turn parsed JSON or YAML into a typed value. An error names `source` and the bad key."""
    try:
        return msgspec.convert(value, target)
    except msgspec.ValidationError as error:
        raise MumuError(f"{source}: {_explain(error, target)}.") from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that suggests the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def _explain(error: Exception, target: type) -> str:
    message = str(error).replace("`$.", "`").replace(" - at ", " at ")
    if unknown := re.search(r"unknown field `(.*?)`", message):
        nearest = difflib.get_close_matches(unknown[1].lower(), [name for name, _ in _fields(target)], n=1)
        message = message.replace("Object contains unknown field", "unknown key")
        message += f" (did you mean `{nearest[0]}`?)" if nearest else ""
    if "Invalid enum value" in message and (key := re.search(r"(\w+)`$", message)):
        choices = [
            choice for name, schema in _fields(target) if name == key[1] for choice in schema.get("enum", ())
        ]
        message += f" (choose from {', '.join(map(str, choices))})" if choices else ""
    return message


def _fields(target: type) -> list[tuple[str, dict[str, Any]]]:
    definitions = msgspec.json.schema(target).get("$defs", {})
    return [
        field for definition in definitions.values() for field in definition.get("properties", {}).items()
    ]


def check_format_version(found: object, newest: int, what: object) -> None:
    """Refuse a stored file that a later release wrote."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise MumuError(f"{what} has no valid format_version, so it is damaged or was not written by MUMU.")
    if found > newest:
        raise MumuError(
            f"{what} has format version {found}, but this MUMU reads up to {newest}. Upgrade MUMU."
        )
