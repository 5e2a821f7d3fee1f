"""CLIPScore (Hessel et al. 2021): the scaled cosine of an image's and a caption's embeddings."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mumu_scoring.captions.image_text_model import ImageTextModel
from mumu_scoring.captions.store import CaptionedImage
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.cores import usable_cores
from mumu_scoring.common.errors import MumuError, OrganizerError
from mumu_scoring.common.images import is_turned, open_image
from mumu_scoring.common.journal import append_to_journal, read_journal
from mumu_scoring.rules import ClipRules

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE_BATCH = 8
_MAX_THREADS = 16


def check_images(images: Sequence[CaptionedImage]) -> None:
    if missing := [image for image in images if not image.path.is_file()]:
        raise MumuError(
            f"CLIPScore needs the captioned images, and {len(missing):,} of them are missing, such as "
            f"{missing[0].path}. Put them back, or pass --skip clipscore."
        )


def image_embeddings(
    images: Sequence[CaptionedImage], model: ImageTextModel, journal_path: Path, watch: Watch
) -> np.ndarray:
    """A float32 row of unit length for each image."""
    stage = "Embedding images for CLIPScore"
    vectors = {
        digest: row for batch in read_journal(journal_path, dict[str, bytes]) for digest, row in batch.items()
    }
    waiting = list({image.digest: image for image in images if image.digest not in vectors}.values())
    batches = [waiting[start : start + _IMAGE_BATCH] for start in range(0, len(waiting), _IMAGE_BATCH)]
    total = len(vectors) + len(waiting)

    def embed(batch: Sequence[CaptionedImage]) -> Any:
        return model.embed_images([_open(image.path) for image in batch])

    with (
        append_to_journal(journal_path) as append,
        closing(_unit_vectors(partial(embed, batch) for batch in batches)) as results,
    ):
        for batch, rows in zip(batches, results, strict=True):
            done = {image.digest: row.astype("<f4").tobytes() for image, row in zip(batch, rows, strict=True)}
            append(done)
            vectors |= done
            watch.report(stage, len(vectors), total)
    return np.stack([np.frombuffer(vectors[image.digest], "<f4") for image in images])


def clip_scores(
    captions: Sequence[str],
    images: np.ndarray,
    model: ImageTextModel,
    rules: ClipRules,
    watch: Watch,
    *,
    plain: bool = False,
) -> np.ndarray:
    """Score captions[i] against the embedding images[i]. `plain` takes no short cut in the text tower."""
    if not captions:
        return np.zeros(0)
    stage = "CLIPScore"
    places = {caption: place for place, caption in enumerate(dict.fromkeys(captions))}
    watch.report(stage, 0, len(places))
    batches = list(model.text_batches([rules.prefix + caption for caption in places], plain=plain))
    texts = np.empty((len(places), images.shape[1]))
    done = 0
    with closing(_unit_vectors(embed for _, embed in batches)) as results:
        for (rows, _), vectors in zip(batches, results, strict=True):
            texts[list(rows)] = vectors
            done += len(rows)
            watch.report(stage, done, len(places))
    cosines = np.einsum("ij,ij->i", texts[[places[caption] for caption in captions]], images)
    return rules.scale * np.maximum(cosines, 0)


def _unit_vectors(batches: Iterable[Callable[[], Any]]) -> Generator[np.ndarray, None, None]:
    """Run whole batches side by side, each on one core.

    Torch's own threads wait for each other at every step, which is slow while Java uses the same cores.
    """
    import torch

    def run(embed: Callable[[], Any]) -> np.ndarray:
        with torch.inference_mode():
            vectors = embed().cpu().double().numpy()
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not (np.isfinite(lengths).all() and lengths.all()):
            raise OrganizerError("The image-text model gives zero or NaN embeddings. Check its weights.")
        return vectors / lengths

    own_threads = torch.get_num_threads()
    workers = min(own_threads if os.environ.get("OMP_NUM_THREADS") else usable_cores(), _MAX_THREADS)
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
    try:
        # On a GPU, convolutions would otherwise round to 10 bits.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield from pool.map(run, batches)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(own_threads)


def _open(path: Path) -> "Image":
    """Upright, as the people who wrote the captions saw it."""
    from PIL import Image, ImageOps

    try:
        with open_image(path) as image:
            image.load()
            return ImageOps.exif_transpose(image) if is_turned(path) else image.copy()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise MumuError(f"Cannot read the image {path}: {error}. Replace it, and run this again.") from error
