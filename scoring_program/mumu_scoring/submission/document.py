"""Cutting predictions.json into its header and one slice of bytes for each image.

Images are then decoded one at a time, so memory stays close to the size of the file.
"""

import codecs
import json
import re
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec

from mumu_scoring.common.textfiles import detect_encoding
from mumu_scoring.rules import UploadLimits
from mumu_scoring.submission.findings import Findings, Unreadable, quoted
from mumu_scoring.submission.package import GB, MB, PREDICTIONS_FILE, Package

FORMAT = 'It must be one JSON object: {"schema_version": "1.0", "model_info": {...}, "predictions": [...]}.'
NOT_FINITE = "Write finite numbers. `json.dump(..., allow_nan=False)` stops at the first that is not."
NOT_TEXT = "Save the file as UTF-8."

_NON_FINITE_WORD = re.compile(rb"(?:NaN|Infinity)(?=\s*[,\]}])")
_ESCAPE = re.compile(rb"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w)|\\\\")


class _Outline(msgspec.Struct):
    predictions: msgspec.Raw = msgspec.Raw()


class _Identified(msgspec.Struct, gc=False):
    image_id: msgspec.Raw


@dataclass
class Document:
    header: bytes
    """The whole file, with an empty list in place of the predictions."""
    records: list[msgspec.Raw] | None


def read_document(package: Package, name: str, limits: UploadLimits, findings: Findings) -> Document:
    size = package.size(name)
    if size > limits.predictions_gb * GB:
        example = f"{PREDICTIONS_FILE} has {size / GB:.2f} GB; the limit is {limits.predictions_gb:g} GB."
        raise Unreadable("too_large", example, "Write it without indentation, and round the numbers.")
    content = _as_utf8(package, name)
    if content.startswith(b"version https://git-lfs"):
        raise Unreadable("lfs_pointer", f"{PREDICTIONS_FILE} is a Git LFS pointer.", "Run `git lfs pull`.")
    try:
        content, listed = _outline(content, findings)
        if memoryview(listed)[:1] != b"[":
            return Document(_header(content, memoryview(b""), limits), None)
        header = _header(content, memoryview(listed), limits)
        _check_value_density(content, listed)
        return Document(header, msgspec.json.decode(listed, type=list[msgspec.Raw]))
    except RecursionError:
        raise too_deep(PREDICTIONS_FILE, limits) from None


def too_deep(where: str, limits: UploadLimits) -> Unreadable:
    return Unreadable("nesting", f"{where} is nested more than {limits.nesting} levels deep.", FORMAT)


def _as_utf8(package: Package, name: str) -> bytearray:
    chunks = package.chunks(name)
    first = next(chunks, b"")
    encoding = detect_encoding(first[:4])
    content = bytearray()
    if encoding.startswith("utf-8"):
        for chunk in chain([first.removeprefix(codecs.BOM_UTF8)], chunks):
            content += chunk
        return content
    try:
        for text in codecs.iterdecode(chain([first], chunks), encoding):
            content += text.encode()
    except UnicodeError:
        raise Unreadable(
            "encoding", f"{PREDICTIONS_FILE} is not valid {encoding.upper()}.", NOT_TEXT
        ) from None
    return content


def _header(content: bytearray, listed: memoryview, limits: UploadLimits) -> bytes:
    """The file's bytes with the predictions list emptied. `listed` is that list's slice of `content`."""
    outside = len(content) - len(listed)
    if outside > limits.record_mb * MB:
        example = (
            f"{PREDICTIONS_FILE} holds more than {limits.record_mb:g} MB outside a list named predictions."
        )
        raise Unreadable("wrong_format", example, FORMAT)
    if not listed:
        return bytes(content)
    # A beginning that is longer than all the rest of the file fits in only one place.
    start = content.index(listed[: outside + 1])
    return bytes(content[: start + 1] + content[start + len(listed) - 1 :])


def _check_value_density(content: bytearray, listed: msgspec.Raw) -> None:
    """Refuse a list of tiny values, such as a billion zeros, which would take 30 times its size to parse."""
    if len(content) > 4 * MB and content.count(b",") * 7 > len(content):
        try:
            msgspec.json.decode(listed, type=list[_Identified])
        except (msgspec.ValidationError, UnicodeDecodeError):
            raise Unreadable("wrong_format", "predictions is not a list of images.", FORMAT) from None


def _outline(content: bytearray, findings: Findings) -> tuple[bytearray, msgspec.Raw]:
    """Find the predictions. Two faults that Python's json writes are noted and patched, to check the rest."""
    patches = [_patch_non_finite, _patch_surrogates]
    while True:
        try:
            return content, msgspec.json.decode(content, type=_Outline).predictions
        except msgspec.ValidationError:
            raise _not_an_object(content) from None
        except UnicodeDecodeError:
            raise Unreadable("encoding", f"{PREDICTIONS_FILE} is not valid UTF-8.", NOT_TEXT) from None
        except msgspec.DecodeError as error:
            # Only the message tells where and why. So msgspec is pinned, and a test holds its words.
            position = re.search(r"\(byte (\d+)\)", str(error))
            offset = int(position[1]) if position else len(content)
            for patch in patches:
                if (patched := patch(content, offset, findings)) is not None:
                    patches.remove(patch)
                    content = patched
                    break
            else:
                raise _syntax_fault(content, offset, str(error)) from None


def _patch_non_finite(content: bytearray, offset: int, findings: Findings) -> bytearray | None:
    word = _NON_FINITE_WORD.search(content, max(offset - 1, 0), offset + 64)
    if not word or word.start() > offset + 1:
        return None
    patched, count = _NON_FINITE_WORD.subn(b"1e999", content)
    example = f"{_locate(content, word.start())}: {word[0].decode()} is not a JSON number."
    findings.fault("nan_or_infinity", example, NOT_FINITE, count)
    return bytearray(patched)


def _patch_surrogates(content: bytearray, offset: int, findings: Findings) -> bytearray | None:
    lone = [escape.start() for escape in _ESCAPE.finditer(content) if escape[1]]
    if not lone or lone[0] > offset:
        return None
    example = f"{_locate(content, lone[0])}: the text holds a lone surrogate, half of a character."
    findings.fault(
        "lone_surrogate", example, "Cut text between characters, not between UTF-16 units.", len(lone)
    )
    patched = content.copy()
    for start in lone:
        patched[start : start + 6] = rb"\ufffd"
    return patched


def _locate(content: bytearray, offset: int) -> str:
    line = content.count(b"\n", 0, offset) + 1
    column = offset - content.rfind(b"\n", 0, offset)
    key = content.rfind(b'"image_id"', 0, offset)
    image_id = re.match(rb'"image_id"\s*:\s*"([^"]*)"', content[key : key + 200]) if key >= 0 else None
    after = f" (after the image_id {quoted(image_id[1].decode(errors='replace'))})" if image_id else ""
    return f"{PREDICTIONS_FILE}, line {line:,}, column {column:,}{after}"


def _not_an_object(content: bytearray) -> Unreadable:
    head = content[:4096].lstrip()
    if head.startswith(b"[") and b'"category_id"' in head:
        what = "a COCO result list. Group the boxes by image, and give label and bbox_xyxy (x1, y1, x2, y2)"
    else:
        what = "a list" if head.startswith(b"[") else "a single value"
    return Unreadable("wrong_format", f"{PREDICTIONS_FILE} is {what}.", FORMAT)


def _syntax_fault(content: bytearray, offset: int, message: str) -> Unreadable:
    if not re.search(rb"\S", content):
        return Unreadable("wrong_format", f"{PREDICTIONS_FILE} is empty.", FORMAT)
    if "truncated" in message:
        example = f"{_locate(content, len(content))}: the file is cut short."
        return Unreadable("cut_short", example, "Write it again, and close it before you zip it.")
    if "trailing characters" in message and content[offset - 1 : offset] == b"{":
        return Unreadable(
            "wrong_format", f"{PREDICTIONS_FILE} is JSON Lines: one object follows another.", FORMAT
        )
    problem = re.sub(r"^JSON is malformed: | \(byte \d+\)$", "", message)
    near = quoted(content[max(offset - 20, 0) : offset + 20].decode(errors="replace"))
    example = f"{_locate(content, offset)}: {problem}, near {near}."
    return Unreadable("not_json", example, "Write it with a JSON library, such as Python's `json.dump`.")


def parse_exactly(text: bytes, where: str, limits: UploadLimits, findings: Findings) -> Any:
    """Parse a small part into plain values, and note the repeated keys that msgspec passes over."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                findings.fault(
                    "repeated_key", f"{where}: the key {quoted(key)} is repeated.", "Write each key once."
                )
            result[key] = value
        return result

    try:
        value = json.loads(text.decode(), object_pairs_hook=mapping, parse_int=_bounded_int)
    except UnicodeDecodeError:
        findings.fault("encoding", f"{where} is not valid UTF-8.", NOT_TEXT)
        return parse_exactly(text.decode(errors="replace").encode(), where, limits, findings)
    except RecursionError:
        raise too_deep(where, limits) from None
    except ValueError as error:
        raise Unreadable("not_json", f"{where} is not valid JSON: {error}.", FORMAT) from None
    if _deeper_than(value, limits.nesting):
        raise too_deep(where, limits)
    return value


def _bounded_int(digits: str) -> int | float:
    return int(digits) if len(digits) < 300 else float(digits)


def _deeper_than(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels):
        nested = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        level = [item for item in chain.from_iterable(nested) if isinstance(item, dict | list)]
    return bool(level)
