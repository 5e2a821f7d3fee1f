"""Text, JSON, JSON Lines and YAML files as people save them: with a byte-order mark, in UTF-16, with CRLF."""

import difflib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from json import detect_encoding
from pathlib import Path
from typing import Any, TextIO, TypeVar

import msgspec
from jiter import from_json
from ruamel.yaml import YAML, MappingNode, SafeConstructor, ScalarNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from mumu_scoring.common.errors import MumuError

T = TypeVar("T")

_log = logging.getLogger(__name__)

SAVE_AS_UTF8 = 'Save it as UTF-8. In Excel, that is File > Save As > "CSV UTF-8".'
WITHOUT_COMMA = "Write numbers with no thousands separator and with a decimal point, as in 6000 and 0.001"
_DEEPEST_YAML = 50
_NUMBER_SIGN_IN_TEXT = re.compile(r"(?m)^[ -]*\w+: +[^\W\d][^#\n]* (#\d.*)")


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
            raise MumuError(f"{path} is not valid {error.encoding.upper()} text. {SAVE_AS_UTF8}") from error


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
                    from_json(content.encode(), catch_duplicate_keys=True)  # msgspec keeps the last one.
                except (msgspec.DecodeError, ValueError, RecursionError) as error:
                    raise MumuError(f"{path}, line {number}: {_explain(error, row_type)}.") from error
                yield number, row


def read_yaml(path: Path) -> Any:
    if (value := parse_yaml(read_text(path), path)) is None:
        _log.warning("%s holds no keys, so it changes nothing.", path)
    return value


def parse_yaml(text: str, source: object, *, as_text: bool = False) -> Any:
    """Parse a YAML 1.2 document, or one value such as that of `--set KEY=VALUE`. Errors name `source`.

    With `as_text`, every scalar stays a string.
    """
    for cut in _NUMBER_SIGN_IN_TEXT.finditer(text):
        _log.warning('%s: "%s" is read as a comment. To keep it, put quotes around the text.', source, cut[1])
    reader = YAML(typ="base" if as_text else "safe", pure=True)
    reader.max_depth = _DEEPEST_YAML
    if not as_text:
        reader.Constructor = _Constructor
    try:
        # Text that is pasted from a web page has no-break spaces in its indents and after its keys.
        return reader.load(re.sub(r"(?m)^[ \xa0]*([\w.]+:\xa0)?", lambda m: m[0].replace("\xa0", " "), text))
    except MaxDepthExceededError:
        raise MumuError(f"{source} is nested too deeply: more than {_DEEPEST_YAML} levels.") from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MumuError(f"{source}{line} is not valid YAML: {error.problem}.") from error
    except (YAMLError, ValueError, TypeError) as error:
        raise MumuError(f"{source} is not valid YAML: {error}.") from error


class _Constructor(SafeConstructor):
    """Keeps YAML 1.1's yes, no, on and off, and refuses a number that its comma has cut in two."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, ScalarNode):
            if not node.style and node.value.lower() in ("yes", "no", "on", "off"):
                return node.value.lower() in ("yes", "on")
        elif node.flow_style and (cut := _number_cut_by_comma(node)):
            problem = f"the comma in {cut} separates two values. {WITHOUT_COMMA}"
            problem += ", and put a space after each comma of a list"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_object(node, deep)

    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any) -> bool:
        if key in mapping:
            raise MarkedYAMLError(problem=f"the key {key!r} is repeated", problem_mark=key_node.start_mark)
        return True


def _number_cut_by_comma(node: Any) -> str | None:
    """Find 6,000 in `[6,000]`, 1,500 in `[1,500, 900]` and 0,5 in `{a: 0,5}`. `[224,224]` is two numbers."""
    if isinstance(node, MappingNode):
        neighbours = [(value, key) for (_, value), (key, after) in pairwise(node.value) if not after.value]
    else:
        neighbours = list(pairwise(node.value))
    joined = [
        f"{left.value},{right.value}"
        for left, right in neighbours
        if right.start_mark.index == left.end_mark.index + 1
        or re.fullmatch(r"(0|[1-9]\d*),00\d", f"{left.value},{right.value}")
    ]
    spaced = len(neighbours) - len(joined)
    # In a list, only a leading zero or spaces after the other commas tell that a comma is inside a number.
    if isinstance(node, MappingNode) or 0 < spaced < len(joined):
        pattern = r"[-+]?\d+,\d.*"
    else:
        pattern = r"[-+]?(\d+,0\d.*|\d{1,3},\d{3}(\.\d+)?|0,\d+)" if spaced else r"[-+]?\d+,0\d.*"
    return next((text for text in joined if re.fullmatch(pattern, text)), None)


def convert(value: Any, target: type[T], source: object) -> T:
    """Turn parsed JSON or YAML into a typed value. An error names `source` and the bad key."""
    try:
        return msgspec.convert(value, target)
    except msgspec.ValidationError as error:
        number = "got `str`" in str(error) and re.search(r"'([-+]?[\d.]+[,，][\d,，. ]+)'", repr(value))
        hint = f" The comma makes {number[1]} a text. {WITHOUT_COMMA}." if number else ""
        raise MumuError(f"{source}: {_explain(error, target)}.{hint}") from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that suggests the nearest choice, or nothing."""
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f' Did you mean "{spellings[nearest[0]]}"?' if nearest else ""


def _explain(error: Exception, target: type) -> str:
    message = str(error).replace("`$.", "`").replace(" - at ", " at ")
    if unknown := re.search(r"unknown field `(.*?)`", message):
        others = [name for name, _ in _fields(target) if name != unknown[1]]
        nearest = difflib.get_close_matches(unknown[1].lower(), others, n=1)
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


def convert_stored(value: Any, target: type[T], newest: int, source: object) -> T:
    """`convert` for a file that MUMU wrote. The version comes first, as a later one may have other keys."""
    check_format_version(value.get("format_version") if isinstance(value, dict) else None, newest, source)
    return convert(value, target, source)
