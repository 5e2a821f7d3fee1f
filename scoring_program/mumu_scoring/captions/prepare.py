"""Everything about captions that does not depend on a submission."""

import logging
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from mumu_scoring.captions import clipscore, ptb, spice, store
from mumu_scoring.captions.clip_models import load_model
from mumu_scoring.captions.java import find_java
from mumu_scoring.captions.store import CaptionedImage
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import CaptionRules

logger = logging.getLogger(__name__)

_JOURNALS = "unfinished"


@dataclass
class Prepared:
    """An earlier reference's results, keyed by their inputs so that they can be reused."""

    tokens: dict[str, str] = field(default_factory=dict)
    tuples: dict[tuple[str, ...], spice.Tuples | msgspec.Raw] = field(default_factory=dict)
    embeddings: dict[str, np.ndarray] = field(default_factory=dict)
    clip_fingerprint: str | None = None


def read_prepared(folder: Path, *, same_model: bool) -> Prepared:
    index, captions, tokens = (
        store.read_index(folder),
        store.read_reference_captions(folder),
        store.read_tokens(folder),
    )
    found = Prepared(dict(zip(chain(*captions), chain(*tokens), strict=True)))
    if index.spice:
        found.tuples = dict(zip(map(tuple, captions), store.read_tuples(folder), strict=True))
    if same_model and index.image_digests:
        found.embeddings = dict(zip(index.image_digests, store.read_embeddings(folder), strict=True))
        found.clip_fingerprint = index.clip_fingerprint
    return found


def prepare_captions(
    images: Sequence[CaptionedImage],
    folder: Path,
    rules: CaptionRules,
    *,
    skip: Collection[str] = (),
    earlier: Prepared | None = None,
    progress: Progress = no_progress,
) -> None:
    """Write the references' tokens and scene graphs and the images' embeddings into `folder`.

    What `earlier` holds is not computed again. After a kill, the same call goes on where it stopped.
    """
    if bare := next((image for image in images if not image.captions), None):
        raise MumuError(f'The image "{bare.image_id}" has no reference caption.')
    watch, known = Watch(progress=progress), earlier or Prepared()
    with_spice, with_clip = "spice" not in skip, "clipscore" not in skip
    groups = [tuple(image.captions) for image in images]
    unparsed = [group for group in groups if with_spice and group not in known.tuples]
    find_java()
    if unparsed:
        spice.install(watch)
    if with_clip:
        clipscore.check_images(images)
    # A model is loaded only if an image is new.
    model = (
        load_model(rules.clip)
        if with_clip and any(i.digest not in known.embeddings for i in images)
        else None
    )
    if model and model.fingerprint != known.clip_fingerprint:
        known.embeddings, known.clip_fingerprint = {}, model.fingerprint
    unembedded = {image.digest: image for image in images if model and image.digest not in known.embeddings}
    if earlier:
        logger.info(
            "Keeping what has not changed: %d images' captions need parsing, and %d images embedding.",
            len(unparsed),
            len(unembedded),
        )
    journals = folder / _JOURNALS
    journals.mkdir(parents=True, exist_ok=True)

    def prepare_text() -> None:
        if new := [caption for caption in chain(*groups) if caption not in known.tokens]:
            known.tokens.update(zip(new, ptb.tokenize(new, watch), strict=True))
        if unparsed:
            texts = [[known.tokens[caption] for caption in group] for group in unparsed]
            tuples = spice.reference_tuples(texts, journals / "tuples", watch)
            known.tuples.update(zip(unparsed, tuples, strict=True))

    def prepare_images() -> None:
        if model:
            # The name keeps a resumed run from mixing the embeddings of two models.
            journal = journals / f"embeddings-{model.fingerprint}"
            rows = clipscore.image_embeddings(list(unembedded.values()), model, journal, watch)
            known.embeddings.update(zip(unembedded, rows, strict=True))

    watch.run_together({"text": prepare_text, "images": prepare_images})
    _write(folder / store.CAPTIONS_FILE, groups)
    _write(folder / store.TOKENS_FILE, [[known.tokens[caption] for caption in group] for group in groups])
    if with_spice:
        _write(folder / store.TUPLES_FILE, [known.tuples[group] for group in groups])
    digests = [image.digest for image in images if with_clip]
    if with_clip:
        np.save(folder / store.EMBEDDINGS_FILE, np.stack([known.embeddings[digest] for digest in digests]))
    fingerprint = known.clip_fingerprint if with_clip else None
    index = store.Index(store.FORMAT_VERSION, len(images), with_spice, fingerprint, digests)
    _write(folder / store.INDEX_FILE, index)
    shutil.rmtree(journals)


def _write(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.encode(value))
