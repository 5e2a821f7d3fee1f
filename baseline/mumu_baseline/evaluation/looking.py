"""What a model finds in a few images."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from mumu_baseline.evaluation.models import open_model
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.images import find_images, list_images
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.predictions import Prediction
from mumu_scoring.split import ANNOTATIONS_FILE

logger = logging.getLogger(__name__)

DRAWINGS = FolderKind("drawings")


def _images(given: Iterable[Path]) -> dict[str, Path]:
    """By the name without its suffix, which is numbered if several images have it."""
    paths: list[Path] = []
    for path in given:
        if not path.exists():
            raise MumuError(f"There is no image or folder at {path}.")
        if (path / ANNOTATIONS_FILE).is_file():
            paths += find_images(path).values()
        else:
            paths += list_images(path) if path.is_dir() else [path]
    found: dict[str, Path] = {}
    seen: Counter[str] = Counter()
    for path in dict.fromkeys(paths):
        name = path.stem
        while seen[name.casefold()]:
            seen[path.stem.casefold()] += 1
            name = f"{path.stem}-{seen[path.stem.casefold()]}"
        found[name], seen[name.casefold()] = path, 1
    return found


def predict(
    model: Path | str,
    images: Path | str | Iterable[Path | str],
    *,
    changes: dict[str, Any] | None = None,
    draw: Path | str | None = None,
    min_score: float | None = None,
    each: Callable[[Path, Prediction], None] = lambda path, prediction: None,
) -> dict[Path, Prediction]:
    """Predict image files, and the images in folders, with a run, a submission folder or a ZIP.

    A submission's own code runs. `changes` are laid over the config's `predict` section. The folder `draw`
    gets each image with its boxes from `min_score` up, and `each` gets each prediction as it is made.
    An unreadable image is an error, after the others are done.
    """
    given = [Path(path) for path in ([images] if isinstance(images, Path | str) else images)]
    opened, found, unreadable = open_model(model, changes), {}, []
    with write_output(draw, DRAWINGS, [model, *given]) if draw else nullcontext() as folder:
        by_id = _images(given)
        if draw:  # An earlier call may have drawn into a folder of images.
            by_id = {name: p for name, p in by_id.items() if Path(draw).resolve() not in p.resolve().parents}
        with closing(opened.predict(by_id)) as answers:
            for path, answer in zip(by_id.values(), answers, strict=True):
                if isinstance(answer, str):
                    logger.warning("%s", answer)
                    unreadable.append(path)
                    continue
                found[path] = answer
                each(path, answer)
                if folder is not None:
                    from mumu_baseline.drawing import draw_prediction

                    drawn = draw_prediction(path, answer, min_score=min_score)
                    drawn.save(folder / f"{answer.image_id}.jpg", quality=90)
    if unreadable:
        raise MumuError(f"{len(unreadable)} of {len(by_id)} images cannot be read: {listed(unreadable)}.")
    return found
