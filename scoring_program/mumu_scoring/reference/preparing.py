"""Making a reference from a split."""

import logging
from collections.abc import Collection
from pathlib import Path

import msgspec

from mumu_scoring.captions import CaptionedImage, Prepared, prepare_captions, read_prepared
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest, value_digest, walk_files
from mumu_scoring.common.outputs import FolderKind, check_output, claim_output, ignore_in_git
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.textfiles import read_json
from mumu_scoring.reference.stored import (
    CAPTIONS_FOLDER,
    IMAGE_IDS_FILE,
    LABELS_FOLDER,
    MANIFEST_FILE,
    REFERENCE_FORMAT,
    Manifest,
    Reference,
    checked_skip,
    load_reference,
    read_settings,
    write_manifest,
)
from mumu_scoring.reference.truth import truth_of
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import (
    ANNOTATIONS_FILE,
    CATEGORIES_FILE,
    ONLY_MODEL_LABELS,
    load_split,
    tags_without_negatives,
)

logger = logging.getLogger(__name__)


def _listed_files(folder: Path) -> list[str]:
    manifest = read_json(folder / MANIFEST_FILE)
    return [MANIFEST_FILE, ".gitignore", *manifest["files"]] if manifest["inputs_digest"] else []


REFERENCE = FolderKind("reference", _listed_files)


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

    A stopped run resumes. Of an earlier reference at `out`, all that still holds is kept, and so are its
    rules unless `rules` is given. The reference is hidden if the split is secret or the earlier one was
    hidden. A metric whose weight is 0 is skipped.
    """
    out = Path(out).resolve()
    check_output(out, REFERENCE, [split_folder])
    split = load_split(split_folder)
    settings = read_settings(out)
    if rules is None and settings and settings.rules != load_rules():
        logger.info("Keeping the rules of the reference in %s. Pass --rules to change them.", out)
    rules = rules or (settings.rules if settings else load_rules())
    hidden = hidden or split.secret or bool(settings and settings.hidden)
    skipped = checked_skip([*skip, *rules.unweighted_metrics])
    unmixed = (msgspec.structs.replace(record, model_labels=None) for record in split.records(rules))
    records, teachers = sorted(unmixed, key=lambda record: record.image_id), split.info.scored_teachers
    if not records:
        raise MumuError(f"{split.folder / ANNOTATIONS_FILE} holds no images.")
    if split.info.labelling and not any(record.is_annotated for record in records):
        raise MumuError(f"{split.folder} {ONLY_MODEL_LABELS}")
    if not rules.weights.captioning:
        # Such a challenge then runs without Java.
        records = [msgspec.structs.replace(record, captions=None) for record in records]
    captioned = [CaptionedImage(r.image_id, split.image_path(r), r.captions) for r in records if r.captions]
    pixels = [] if "clipscore" in skipped else [image.digest for image in captioned]
    labels = msgspec.to_builtins([split.categories, records, split.info.generated, *teachers])
    # Where the formats score alike, the older one keeps the digest that verdicts and rankings name.
    version = REFERENCE_FORMAT if teachers or tags_without_negatives(records, rules) else 1
    inputs_digest = value_digest([version, labels, pixels, msgspec.to_builtins(rules), hidden, skipped])
    earlier = _earlier_reference(out)
    if earlier is None or earlier.inputs_digest != inputs_digest:
        with claim_output(out, REFERENCE) as output:
            # Unfinished work is resumed only for the same inputs.
            folder = output.work_folder / inputs_digest
            if folder.is_dir():
                logger.info("Resuming the work in %s.", output.work_folder)
            folder.mkdir(parents=True, exist_ok=True)
            if hidden:
                ignore_in_git(folder)
            if captioned:
                (folder / CAPTIONS_FOLDER).mkdir(exist_ok=True)
                prepare_captions(
                    captioned,
                    folder / CAPTIONS_FOLDER,
                    rules.captioning,
                    skip=skipped,
                    earlier=_prepared_captions(earlier, rules),
                    progress=progress,
                )
            truth_of(split, records, rules).save(folder / LABELS_FOLDER)
            write_json(folder / IMAGE_IDS_FILE, [record.image_id for record in records])
            write_json(folder / CATEGORIES_FILE, msgspec.to_builtins(split.categories))
            generated = split.info.generated
            files = {
                name: file_digest(folder / name)
                for name in sorted(walk_files(folder))
                if name != MANIFEST_FILE
            }
            manifest = Manifest(version, hidden, generated, skipped, rules, inputs_digest, files, teachers)
            write_manifest(folder, manifest)
            output.publish(folder)
    if len(captioned) == 1:
        logger.warning(
            "Only one image has captions. CIDEr weighs words by how few images use them, so it is then 0."
        )
    return load_reference(out)


def _earlier_reference(out: Path) -> Reference | None:
    try:
        return load_reference(out)
    except MumuError:
        return None


def _prepared_captions(earlier: Reference | None, rules: Rules) -> Prepared | None:
    if earlier is None or not (earlier.folder / CAPTIONS_FOLDER).is_dir():
        return None
    same_model = earlier.rules.captioning.clip == rules.captioning.clip
    return read_prepared(earlier.folder / CAPTIONS_FOLDER, same_model=same_model)
