"""Making a reference from a split."""

import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from mumu_scoring.captions import CaptionedImage, prepare_captions
from mumu_scoring.common.atomic import check_replaceable, publish_folder, write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.reference.stored import (
    CAPTIONS_FOLDER,
    IMAGE_IDS_FILE,
    LABELS_FOLDER,
    MANIFEST_FILE,
    REFERENCE_FORMAT,
    Manifest,
    Reference,
    checked_skip,
    file_digest,
    load_reference,
    value_digest,
    write_manifest,
)
from mumu_scoring.reference.truth import truth_of
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import ANNOTATIONS_FILE, CATEGORIES_FILE, load_split

logger = logging.getLogger(__name__)


def prepare_reference(
    split_folder: Path | str,
    out: Path | str,
    *,
    rules: Rules | None = None,
    hidden: bool = False,
    skip: Collection[str] = (),
    progress: Progress = no_progress,
) -> Reference:
    """Compute all that scoring needs and that no submission changes.

    A stopped run resumes, and a reference at `out` that is up to date is kept.
    """
    rules, skipped, out = rules or load_rules(), checked_skip(skip), Path(out).resolve()
    check_replaceable(out, MANIFEST_FILE)
    split = load_split(split_folder)
    if split.folder.resolve().is_relative_to(out):
        raise MumuError(
            f"The split lies inside {out}, which the reference would replace. Name another place."
        )
    records = sorted(split.records(rules), key=lambda record: record.image_id)
    if not records:
        raise MumuError(f"{split.folder / ANNOTATIONS_FILE} holds no images.")
    if not rules.weights.captioning:
        # Such a challenge then runs without Java.
        records = [msgspec.structs.replace(record, captions=None) for record in records]
    captioned = [CaptionedImage(r.image_id, split.image_path(r), r.captions) for r in records if r.captions]
    pixels = [] if "clipscore" in skipped else [_image_digest(image) for image in captioned]
    labels = msgspec.to_builtins([split.categories, records, split.info.generated])
    inputs_digest = value_digest(
        [REFERENCE_FORMAT, labels, pixels, msgspec.to_builtins(rules), hidden, skipped]
    )
    if not _is_up_to_date(out, inputs_digest):
        with _resumable_folder(out, inputs_digest) as folder:
            if captioned:
                (folder / CAPTIONS_FOLDER).mkdir(exist_ok=True)
                prepare_captions(
                    captioned, folder / CAPTIONS_FOLDER, rules.captioning, skip=skipped, progress=progress
                )
            truth_of(split, records, rules).save(folder / LABELS_FOLDER)
            write_json(folder / IMAGE_IDS_FILE, [record.image_id for record in records])
            write_json(folder / CATEGORIES_FILE, msgspec.to_builtins(split.categories))
            generated = split.info.generated
            files = _file_digests(folder)
            write_manifest(
                folder, Manifest(REFERENCE_FORMAT, hidden, generated, skipped, rules, inputs_digest, files)
            )
    if len(captioned) == 1:
        logger.warning(
            "Only one image has captions. CIDEr weighs words by how few images use them, so it is then 0."
        )
    return load_reference(out)


def _image_digest(image: CaptionedImage) -> str:
    try:
        return file_digest(image.path)
    except OSError as error:
        problem = f'Cannot read {image.path} (image "{image.image_id}"): {error.strerror}.'
        raise MumuError(f"{problem} CLIPScore needs every captioned image.") from error


def _is_up_to_date(out: Path, inputs_digest: str) -> bool:
    try:
        return load_reference(out).inputs_digest == inputs_digest
    except MumuError:
        return False


def _file_digests(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    names = sorted(path.relative_to(folder).as_posix() for path in files)
    return {name: file_digest(folder / name) for name in names if name != MANIFEST_FILE}


@contextmanager
def _resumable_folder(out: Path, inputs_digest: str) -> Iterator[Path]:
    """A work folder beside `out` that outlives a failure, and is reused only for the same inputs."""
    from filelock import FileLock, Timeout

    workplace = out.with_name(f".{out.name}.preparing")
    workplace.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(workplace / "lock").acquire(timeout=0)
    except Timeout:
        raise MumuError(f"Another process is preparing {out}. Wait for it, or name another place.") from None
    with lock:
        folder = workplace / inputs_digest
        if folder.is_dir() and any(path.is_file() for path in folder.rglob("*")):
            logger.info("Resuming the work in %s.", workplace)
        folder.mkdir(exist_ok=True)
        yield folder
        publish_folder(folder, out, MANIFEST_FILE)
        shutil.rmtree(workplace, ignore_errors=True)
