"""Fixing what is mechanical in a submission. Anything that takes a decision is left as it is."""

import hashlib
import json
import os
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from mumu_scoring.common.archives import write_zip
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FileKind, Inputs, write_output
from mumu_scoring.rules import NAMESPACES, Rules
from mumu_scoring.submission.checks import intended_tag
from mumu_scoring.submission.document import Document, parse_exactly, read_document
from mumu_scoring.submission.findings import Findings, Rejected, place, quoted
from mumu_scoring.submission.identifiers import IdGuesser
from mumu_scoring.submission.layout import check_layout, outer_folder
from mumu_scoring.submission.package import PREDICTIONS_FILE, Package, open_package
from mumu_scoring.submission.shapes import check_header
from mumu_scoring.submission.validation import check_record_size
from mumu_scoring.text_rules import CONTROL, LINE_BREAK, caption_tokens, shorten_caption

# A fixed copy is known by these. JSON has no comments, but no usual writer ends a file like this.
_ZIP_COMMENT = "Mended by mumu validate --fix"
_JSON_END = b"\n] }\n"


def _is_fixed_copy(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            file.seek(-len(_JSON_END), os.SEEK_END)
            return file.read() == _JSON_END
    with zipfile.ZipFile(path) as archive:
        # The first release wrote no comment, and gave every entry this date, version and mode.
        marks = {
            (entry.date_time[0], entry.extract_version, entry.external_attr) for entry in archive.infolist()
        }
        released = (
            marks == {(1980, zipfile.ZIP64_VERSION, 0o600 << 16)} and PREDICTIONS_FILE in archive.namelist()
        )
        return released or archive.comment == _ZIP_COMMENT.encode()


FIXED_COPY = FileKind("fixed copy", _is_fixed_copy)


def fix_submission(
    path: Path, out: Path, rules: Rules, image_ids: Collection[str] | None = None, inputs: Inputs = ()
) -> list[str]:
    """Write a fixed copy to `out`, a .zip or a .json, and return a line for each change."""
    if out.resolve().is_relative_to(path.resolve()):
        raise MumuError(f"--out must lie outside {path}, so that the original stays as it is.")
    findings = Findings()
    fixer = _Fixer(rules, image_ids)
    with (
        write_output(out, FIXED_COPY, [path, *inputs]) as scratch,
        open_package(path, rules.upload, findings) as package,
    ):
        as_zip = out.suffix.lower() == ".zip"
        if as_zip and package.bare:
            raise MumuError(f"{path} holds only predictions, so --out must be a .json file.")
        layout = Findings()
        name = check_layout(package, layout)
        if name is None:
            raise Rejected(list(layout.faults.values()))
        document = read_document(package, name, rules.upload, findings)
        header = parse_exactly(document.header, name, rules.upload, findings)
        if document.records is None:
            check_header(header, rules.limits, findings)
        if findings.faults:
            raise Rejected(list(findings.faults.values()))
        if as_zip:
            fixer.write_zip(scratch, package, name, fixer.file(header, document))
        else:
            with scratch.open("wb") as file:
                file.writelines(fixer.file(header, document))
    return fixer.changes


def fix_prediction(value: dict[str, Any], rules: Rules) -> list[str]:
    """Fix the tags, detections and caption of one prediction in place, and return the changes."""
    return _Fixer(rules, None).contents(value)


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


class _Fixer:
    def __init__(self, rules: Rules, image_ids: Collection[str] | None) -> None:
        self.rules = rules
        self.expected = set(image_ids or ())
        self.guesser = IdGuesser(self.expected)
        self.changes: list[str] = []

    def write_zip(
        self, path: Path, package: Package, predictions_name: str, predictions: Iterator[bytes]
    ) -> None:
        root = outer_folder(package)
        if not all(name.startswith(root) for name in package.files):
            root = ""
        if root:
            self.changes.append(f"Moved the files out of the outer folder {quoted(root)}.")
        files = {name: package.chunks(name) for name in package.files} | {predictions_name: predictions}
        write_zip(path, {name.removeprefix(root): files[name] for name in files}, comment=_ZIP_COMMENT)

    def file(self, header: dict[str, Any], document: Document) -> Iterator[bytes]:
        fields = [
            _encode(key) + b":" + _encode(value) for key, value in header.items() if key != "predictions"
        ]
        yield b"{" + b",".join([*fields, b'"predictions":['])
        written: set[bytes] = set()
        for position, record in enumerate(document.records or ()):
            check_record_size(record, position, self.rules.upload)
            text = self._record(bytes(record), position)
            digest = hashlib.sha256(text).digest()
            if digest in written:
                self.changes.append(
                    f"{place(position, None)}: dropped, as an exact copy of an earlier prediction."
                )
                continue
            yield (b",\n" if written else b"\n") + text
            written.add(digest)
        yield _JSON_END

    def _record(self, text: bytes, position: int) -> bytes:
        findings = Findings()
        value = parse_exactly(text, place(position, None), self.rules.upload, findings)
        # Writing it anew would settle a repeated key or a broken character by chance.
        if findings.faults or not isinstance(value, dict):
            return text
        where = place(position, value.get("image_id"))
        changes = [*self._image_id(value), *self.contents(value)]
        self.changes += [f"{where}: {change}" for change in changes]
        return _encode(value)

    def contents(self, prediction: dict[str, Any]) -> list[str]:
        return [*self._tags(prediction), *self._detections(prediction), *self._caption(prediction)]

    def _image_id(self, prediction: dict[str, Any]) -> Iterator[str]:
        given = prediction.get("image_id")
        if type(given) in (str, int) and given not in self.expected:
            meant = self.guesser.guess(str(given)) or str(given)
            if meant != given:
                prediction["image_id"] = meant
                yield f"image_id is now {quoted(meant)}."

    def _tags(self, prediction: dict[str, Any]) -> Iterator[str]:
        tags = prediction.get("tags")
        if not isinstance(tags, dict) or not set(tags) <= set(NAMESPACES):
            return
        if not all(
            isinstance(labels, list) and all(isinstance(x, str) for x in labels) for labels in tags.values()
        ):
            return
        fixed: dict[str, list[str]] = {namespace: [] for namespace in NAMESPACES}
        for namespace in NAMESPACES:
            if namespace not in tags:
                yield f"added an empty tags.{namespace}."
            for label in tags.get(namespace, ()):
                known = label in self.rules.tags[namespace]
                home, spelled = (not known and intended_tag(label, namespace, self.rules)) or (
                    namespace,
                    label,
                )
                if spelled in fixed[home]:
                    yield f"dropped the repeated tag {quoted(label)}."
                    continue
                fixed[home].append(spelled)
                if (home, spelled) != (namespace, label):
                    yield f'the {namespace} tag {quoted(label)} is now the {home} tag "{spelled}".'
        prediction["tags"] = fixed

    def _detections(self, prediction: dict[str, Any]) -> Iterator[str]:
        detections = prediction.get("detections")
        if not isinstance(detections, list) or not all(isinstance(item, dict) for item in detections):
            return
        for number, detection in enumerate(detections):
            label = detection.get("label")
            if isinstance(label, str) and label != label.lower():
                detection["label"] = label.lower()
                yield f"detections[{number}] now has the label {quoted(label.lower())}."
        most = self.rules.limits.detections_per_image
        if len(detections) > most and all(type(item.get("score")) in (int, float) for item in detections):
            best = sorted(range(len(detections)), key=lambda number: -detections[number]["score"])[:most]
            prediction["detections"] = [detections[number] for number in sorted(best)]
            yield f"kept the {most} highest-scoring of {len(detections):,} detections."

    def _caption(self, prediction: dict[str, Any]) -> Iterator[str]:
        caption, limits = prediction.get("caption"), self.rules.limits
        if not isinstance(caption, str):
            return
        too_long = (
            len(caption) > limits.caption_characters or len(caption_tokens(caption)) > limits.caption_tokens
        )
        if too_long or CONTROL.search(caption) or LINE_BREAK.search(caption):
            prediction["caption"] = shorten_caption(caption, limits.caption_tokens, limits.caption_characters)
            yield f"caption is now {quoted(prediction['caption'], limits.caption_characters)}."
