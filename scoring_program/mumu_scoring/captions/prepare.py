"""Everything about captions that does not depend on a submission."""

import shutil
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from mumu_scoring.captions import clipscore, ptb, spice, store
from mumu_scoring.captions.clip_models import ImageTextModel, load_model
from mumu_scoring.captions.java import find_java
from mumu_scoring.captions.store import CaptionedImage
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import CaptionRules

_JOURNALS = "unfinished"


def prepare_captions(
    images: Sequence[CaptionedImage],
    folder: Path,
    rules: CaptionRules,
    *,
    skip: Collection[str] = (),
    progress: Progress = no_progress,
) -> None:
    """Write the references' tokens and scene graphs and the images' embeddings into `folder`.

    After a kill, the same call goes on where it stopped.
    """
    if bare := next((image for image in images if not image.captions), None):
        raise MumuError(f'The image "{bare.image_id}" has no reference caption.')
    watch = Watch(progress=progress)
    find_java()
    if "spice" not in skip:
        spice.install(watch)
    if "clipscore" not in skip:
        clipscore.check_images(images)
    model = None if "clipscore" in skip else load_model(rules.clip)

    journals = folder / _JOURNALS
    journals.mkdir(parents=True, exist_ok=True)
    stages: dict[str, Callable[[], None]] = {"text": lambda: _prepare_text(images, folder, skip, watch)}
    if model is not None:
        stages["images"] = lambda: _prepare_images(images, folder, model, watch)
    watch.run_together(stages)
    fingerprint = model.fingerprint if model else None
    _write(
        folder / store.INDEX_FILE,
        store.Index(store.FORMAT_VERSION, len(images), "spice" not in skip, fingerprint),
    )
    shutil.rmtree(journals)


def _prepare_text(
    images: Sequence[CaptionedImage], folder: Path, skip: Collection[str], watch: Watch
) -> None:
    flat = iter(ptb.tokenize([caption for image in images for caption in image.captions], watch))
    tokens = [list(islice(flat, len(image.captions))) for image in images]
    _write(folder / store.CAPTIONS_FILE, [list(image.captions) for image in images])
    _write(folder / store.TOKENS_FILE, tokens)
    if "spice" not in skip:
        _write(
            folder / store.TUPLES_FILE, spice.reference_tuples(tokens, folder / _JOURNALS / "tuples", watch)
        )


def _prepare_images(
    images: Sequence[CaptionedImage], folder: Path, model: ImageTextModel, watch: Watch
) -> None:
    # The name keeps a resumed run from mixing the embeddings of two models.
    journal = folder / _JOURNALS / f"embeddings-{model.fingerprint}"
    np.save(folder / store.EMBEDDINGS_FILE, clipscore.image_embeddings(images, model, journal, watch))


def _write(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.encode(value))
