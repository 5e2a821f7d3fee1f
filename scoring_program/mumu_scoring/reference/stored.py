"""Opening a reference folder, with every file checked against the manifest."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError, OrganizerError, listed
from mumu_scoring.common.files import file_digest, value_digest
from mumu_scoring.common.textfiles import check_format_version, convert, read_json
from mumu_scoring.reference.truth import UNCHECKED, GroundTruth
from mumu_scoring.rules import Rules
from mumu_scoring.split import ANNOTATIONS_FILE, CATEGORIES_FILE, Category

REFERENCE_FORMAT = 2
"""Format 2 does not score a tag without a checked negative. Format 1 does, and keeps its scores."""
MANIFEST_FILE = "reference.json"
IMAGE_IDS_FILE = "image_ids.json"
LABELS_FOLDER = "labels"
CAPTIONS_FOLDER = "captions"
SKIPPABLE = ("spice", "clipscore")


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    format_version: int
    hidden: bool
    generated: bool
    skipped: tuple[str, ...]
    rules: Rules
    inputs_digest: str
    """Names the split, images and options that the reference was made from."""
    files: dict[str, str]
    teachers: tuple[str, ...] = ()
    """The models that gave some of its labels."""


@dataclass(frozen=True)
class Reference:
    folder: Path
    digest: str
    """SHA-256 over the rules and every file."""
    rules: Rules = field(repr=False)
    hidden: bool
    generated: bool
    skipped: tuple[str, ...]
    inputs_digest: str
    format_version: int = REFERENCE_FORMAT
    teachers: tuple[str, ...] = ()

    @cached_property
    def image_ids(self) -> list[str]:
        """Sorted by code point."""
        return read_json(self.folder / IMAGE_IDS_FILE)

    @cached_property
    def categories(self) -> tuple[Category, ...]:
        return msgspec.json.decode((self.folder / CATEGORIES_FILE).read_bytes(), type=tuple[Category, ...])

    @cached_property
    def _labels(self) -> GroundTruth:
        return GroundTruth.load(self.folder / LABELS_FOLDER)

    @cached_property
    def _lacks_negative(self) -> np.ndarray:
        return (self._labels.tags == 1).any(axis=0) & ~(self._labels.tags == 0).any(axis=0)

    @cached_property
    def truth(self) -> GroundTruth:
        """The labels that are scored."""
        if self.format_version == 1:
            return self._labels
        return replace(self._labels, tags=np.where(self._lacks_negative, UNCHECKED, self._labels.tags))

    @property
    def scored_tag_count(self) -> int:
        """The number of tags that A is the mean of."""
        return int((self.truth.tags == 1).any(axis=0).sum())

    @property
    def caveats(self) -> list[str]:
        """Why its scores may say little about real use."""
        generated = "The images are generated, so these scores say nothing about photos."
        model_labelled = (
            f"The references are model-labelled, in whole or in part, by {listed(self.teachers)}. "
            "To that extent, these scores measure agreement with a model, and not accuracy."
        )
        return [generated] * self.generated + [model_labelled] * bool(self.teachers)

    @property
    def notes(self) -> list[str]:
        """What a reader of any score must know about these labels. They tell no secret."""
        notes = self.caveats
        if tags := [self.rules.tag_labels[column][1] for column in np.flatnonzero(self._lacks_negative)]:
            which = f"{len(tags)} of them" if self.hidden else listed(tags)
            notes.append(
                f"Tags without a checked negative ({which}) are free points. This older reference still "
                "scores them, so that its scores do not change. `mumu prepare` leaves them out."
                if self.format_version == 1
                else f"Tags without a checked negative ({which}) are not scored, since giving such a tag to "
                "every image is never wrong."
            )
        return notes

    @property
    def gaps(self) -> list[str]:
        """Why this reference cannot give a final score. A part whose weight is 0 is not needed."""
        weights, truth = self.rules.weights, self.truth
        parts = {
            "no tag has both a positive image and a checked negative": weights.tagging
            and not self.scored_tag_count,
            "no image has an object": weights.detection and truth.object_is_crowd.all(),
            "no image has a caption": weights.captioning and not len(truth.captioned_rows),
        }
        for metric in self.skipped:
            needed = weights.captioning and getattr(self.rules.captioning.weights, metric)
            parts[f"it was prepared with --skip {metric}"] = needed
        return [reason for reason, missing in parts.items() if missing]

    @property
    def gives_final(self) -> bool:
        return not self.gaps


def checked_skip(skip: Collection[str]) -> tuple[str, ...]:
    if unknown := set(skip).difference(SKIPPABLE):
        raise MumuError(f"Only {' and '.join(SKIPPABLE)} can be skipped, not {', '.join(sorted(unknown))}.")
    return tuple(metric for metric in SKIPPABLE if metric in skip)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = msgspec.to_builtins(manifest)
    write_json(folder / MANIFEST_FILE, {"digest": value_digest(content), **content})


def read_settings(folder: Path) -> Manifest | None:
    """The manifest of the reference in `folder`, if there is one, even where its other files are damaged."""
    if not (folder / MANIFEST_FILE).is_file():
        return None
    try:
        return convert(read_json(folder / MANIFEST_FILE), Manifest, folder / MANIFEST_FILE)
    except MumuError as error:
        raise MumuError(
            f"The rules and the secrecy of the reference {folder} cannot be kept: {error}\n"
            "Remove that folder to start afresh."
        ) from None


def load_reference(folder: Path | str) -> Reference:
    """Open what `prepare_reference` wrote. Raises OrganizerError if it is damaged or too new."""
    folder = Path(folder)
    if not (folder / MANIFEST_FILE).is_file():
        what = "a split" if (folder / ANNOTATIONS_FILE).is_file() else f"without {MANIFEST_FILE}"
        raise OrganizerError(f"{folder} is {what}, so it is not a reference. `mumu prepare` makes one.")
    try:
        content = read_json(folder / MANIFEST_FILE)
        version = content.get("format_version") if isinstance(content, dict) else None
        check_format_version(version, REFERENCE_FORMAT, f"The reference {folder}")
        digest = content.pop("digest", None)
        if digest != value_digest(content):
            raise MumuError(_damaged(folder, MANIFEST_FILE, "was changed"))
        manifest = convert(content, Manifest, folder / MANIFEST_FILE)
    except MumuError as error:
        raise OrganizerError(str(error)) from None
    for name, expected in manifest.files.items():
        try:
            if file_digest(folder / name) != expected:
                raise OrganizerError(_damaged(folder, name, "was changed"))
        except OSError as error:
            raise OrganizerError(_damaged(folder, name, f"cannot be read ({error.strerror})")) from None
    return Reference(
        folder,
        digest,
        manifest.rules,
        manifest.hidden,
        manifest.generated,
        manifest.skipped,
        manifest.inputs_digest,
        manifest.format_version,
        manifest.teachers,
    )


def _damaged(folder: Path, name: str, how: str) -> str:
    return f"The reference {folder} is damaged: {name} {how}. Copy it again, or run `mumu prepare`."
