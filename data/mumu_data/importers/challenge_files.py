"""The challenge's own train_tag_{quality,scene,event}.jsonl and train_caption.jsonl."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from mumu_data.importers.image_folder import path_parts
from mumu_data.importers.lines import UNREADABLE_ROW
from mumu_data.importers.source import Entry, Report, Source
from mumu_data.tags import Verdicts
from mumu_scoring.common.textfiles import did_you_mean, read_json_lines
from mumu_scoring.rules import NAMESPACES, Rules

_LICENCE = "The MUMU Challenge's training files. Images keep the terms of the data sets that they come from."
_PART = re.compile(rf"\s*({'|'.join(NAMESPACES)})\s*:(.*)", re.IGNORECASE | re.DOTALL)


class _Line(msgspec.Struct):
    image: str | None = None
    image_path: str | None = None
    path: str | None = None
    image_fname: str | None = None
    target: str | None = None
    caption: str | None = None
    namespace: str | None = None
    all_captions: list[str] | None = None


def read_challenge_files(report: Report, files: Sequence[Path], rules: Rules) -> Source:
    entries: dict[str, Entry] = {}
    for path in files:
        for number, line in read_json_lines(path, _Line):
            place = f"{path.name}, line {number}"
            names = [name for name in (line.image, line.image_path, line.path, line.image_fname) if name]
            if not names:
                report(UNREADABLE_ROW, place, "it has none of image, image_path, path and image_fname")
                continue
            # The longest name tells most: `image_fname` alone may fit files in several folders.
            name = max(("/".join(path_parts(name)) for name in names), key=len)
            entry = entries.get(name) or Entry([name])
            if problem := _add_labels(entry, line, path.stem.lower(), rules):
                report(UNREADABLE_ROW, place, problem)
            else:
                entries[name] = entry
    return Source("mumu", _LICENCE, entries.values())


def _add_labels(entry: Entry, line: _Line, file_name: str, rules: Rules) -> str | None:
    """Returns what is wrong with the line, if anything."""
    parts = [_PART.fullmatch(part) for part in (line.target or "").split("|") if part.strip()]
    if parts and all(parts):
        target = {part[1].lower(): part[2] for part in parts if part}
        verdicts = _verdicts(target, line.namespace, file_name, rules)
        if isinstance(verdicts, str):
            return verdicts
        known = entry.tags or {}
        entry.tags = known | {tag: applies or known.get(tag, False) for tag, applies in verdicts.items()}
        return None
    if "tag" in re.split(r"[\W_]", file_name) or (line.namespace or "").strip().lower() in NAMESPACES:
        return (
            f'its target "{line.target}" has not the form "quality: blur, noise | scene: none | event: none"'
        )
    captions = [text for text in (*(line.all_captions or ()), line.target, line.caption) if text is not None]
    if not captions:
        return "it has none of target, caption and all_captions"
    entry.captions = list(dict.fromkeys(text.strip() for text in (*(entry.captions or ()), *captions)))
    return None


def _verdicts(target: dict[str, str], namespace: str | None, file_name: str, rules: Rules) -> Verdicts | str:
    """In the annotated part, `none` means that no tag applies. In the others, it means not annotated."""
    labels = {
        name: {re.sub(r"[\s-]+", "_", word.strip().lower()) for word in re.split("[,;]", text)} - {"none", ""}
        for name, text in target.items()
    }
    if namespace := (namespace or "").strip().lower():
        annotated = [namespace]
    else:
        named = [name for name in NAMESPACES if name in file_name]
        annotated = [name for name in labels if not named or name in named or labels[name]]
    verdicts: Verdicts = {}
    for name in annotated:
        if name not in labels:
            return f'its namespace is "{name}", but its target has no such part'
        if unknown := min(labels[name].difference(rules.tags[name]), default=None):
            return f'"{unknown}" is no {name} tag.{did_you_mean(unknown, rules.tags[name])}'
        verdicts |= {(name, label): label in labels[name] for label in rules.tags[name]}
    return verdicts
