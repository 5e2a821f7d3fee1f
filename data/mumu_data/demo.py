"""The demo set: a small generated challenge with all three tasks and novel categories."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mumu_data.challenge import (
    CHALLENGE_FILE,
    ORGANIZER_FOLDER,
    PRIVATE_TEST,
    PUBLIC_TEST,
    SPLIT_NAMES,
    TEST_SPLITS,
    TRAIN,
    VALIDATION,
    Challenge,
    ChallengeKind,
    load_challenge,
    split_files,
    write_challenge_info,
)
from mumu_data.drawing import BACKDROPS, EVENTS, draw_scene
from mumu_scoring.common.degradations import degrade
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import write_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.split import Category, LabelledObject, Record, SplitInfo, write_split_files

DEMO_FOLDER = Path("outputs/demo-data")
TRAIN_IMAGES = 2000
EVAL_IMAGES = 60

_DESCRIPTION = "Generated demo set of drawn shapes. Its scores say nothing about photos."
_LICENCES = {"demo": "Apache-2.0"}
# Every colour and shape of a novel category occurs in a base one, so that a model can generalize to it.
_BASE = ("red circle", "red square", "blue square", "blue triangle", "yellow triangle", "purple circle")
_NOVEL = {
    TRAIN: (),
    VALIDATION: ("yellow circle", "purple square"),
    PUBLIC_TEST: ("red triangle", "yellow square"),
    PRIVATE_TEST: ("blue circle", "purple triangle"),
}
# The faults that are still plain to see at 64 pixels.
_FAULTS = ("blur", "low_contrast", "noise", "overexposure", "underexposure")
_DEMO_SET = ChallengeKind("demo set", lambda folder: (CHALLENGE_FILE, *split_files(folder)))


def make_demo(
    out: Path | str,
    *,
    seed: int = 0,
    train_images: int = TRAIN_IMAGES,
    eval_images: int = EVAL_IMAGES,
    progress: Progress = no_progress,
) -> Challenge:
    """Generate the demo challenge in `out`. It replaces an earlier demo set there, and nothing else."""
    out = Path(out)
    if min(train_images, eval_images) < 1 or seed < 0:
        raise MumuError("The demo needs at least one image in each split, and a seed of 0 or more.")
    _existing_demo(out)
    counts = {name: train_images if name == TRAIN else eval_images for name in SPLIT_NAMES}
    with write_output(out, _DEMO_SET) as scratch:
        for position, (name, count) in enumerate(counts.items()):
            (scratch / name / "images").mkdir(parents=True)
            categories = [*map(Category, _BASE), *(Category(label, novel=True) for label in _NOVEL[name])]
            records = _draw_split(scratch / name, count, np.random.default_rng([seed, position]), progress)
            secret = name in TEST_SPLITS or None
            info = SplitInfo(generated=True, description=_DESCRIPTION, licences=_LICENCES, secret=secret)
            write_split_files(scratch / name, categories, sorted(records, key=lambda r: r.image_id), info)
        write_challenge_info(scratch, generated=True, description=_DESCRIPTION, images=counts)
    return load_challenge(out)


def ensure_demo(out: Path | str = DEMO_FOLDER) -> Challenge:
    """Open the demo set in `out`, generating it first if it is not there."""
    return _existing_demo(Path(out)) or make_demo(out)


def _existing_demo(folder: Path) -> Challenge | None:
    if not (folder / CHALLENGE_FILE).is_file():
        return None
    challenge = load_challenge(folder)
    if not challenge.generated or (folder / ORGANIZER_FOLDER).exists():
        raise MumuError(f"{folder} holds a real challenge, not the demo set. Name another place.")
    return challenge


def _draw_split(folder: Path, count: int, rng: np.random.Generator, progress: Progress) -> Iterator[Record]:
    novel = _NOVEL[folder.name]
    for number in range(count):
        backdrop = BACKDROPS[rng.integers(len(BACKDROPS))]
        event = str(rng.choice(list(EVENTS))) if rng.random() < 0.6 else None
        fault = str(rng.choice(_FAULTS)) if rng.random() < 0.45 else None
        labels = rng.choice(_BASE + novel, rng.choice((1, 2, 3), p=(0.55, 0.35, 0.1)), replace=False).tolist()
        if number < len(novel) and novel[number] not in labels:
            labels[0] = novel[number]  # Even the smallest split has novel objects.
        image, boxes = draw_scene(backdrop, event, labels, rng)
        image_id = rng.bytes(8).hex()
        path = f"images/{image_id}.jpg"
        (degrade(image, fault, rng) if fault else image).save(folder / path, quality=92)
        yield Record(
            image_id,
            path,
            *image.size,
            tags={
                "quality": [fault or "quality_good"],
                "scene": list(backdrop.tags),
                "event": [event] if event else [],
            },
            objects=[LabelledObject(label, box) for label, box in zip(labels, boxes, strict=True)],
            captions=_captions(labels, backdrop.phrase, event),
            source="demo",
        )
        progress(f"Drawing {folder.name}", number + 1, count)


def _captions(labels: Sequence[str], place: str, event: str | None) -> list[str]:
    *others, last = (f"a {label}" for label in labels)
    things = f"{', '.join(others)} and {last}" if others else last
    occasion = f" {EVENTS[event]}" if event else ""
    return [
        f"{things.capitalize()} {place}{occasion}.",
        f"There is {things} {place}.",
        f"A picture of {things}{occasion or ' ' + place}.",
        f"{things.capitalize()} {'are' if others else 'is'} {place}.",
    ]
