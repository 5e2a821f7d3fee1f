"""A seeded, generated split and a submission for it. It times the code and says nothing about models."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from mumu_scoring import Detection, ModelInfo, Prediction, Tags, load_rules
from mumu_scoring.predictions import write_predictions
from mumu_scoring.split import Category, LabelledObject, Record, SplitInfo, write_split_files

WIDTH, HEIGHT = 640, 480
DISTINCT_IMAGES = 16

_SLOTS = [
    words.split(",")
    for words in (
        "a,the,one,another",
        "small,large,young,old,red,white,brown,black,wooden,tall,striped,busy",
        "man,woman,child,dog,cat,horse,bus,train,truck,bird,giraffe,skier,chef,player,zebra,boat",
        "standing,sitting,waiting,resting,moving,parked,playing,walking",
        "on,near,beside,behind,in front of,under",
        "a table,the street,a field,the beach,a bench,a building,the water,a fence,a kitchen,a tree",
        "with a ball,with an umbrella,at night,in the snow,with two people,in the sun,downtown,with kites",
    )
]


@dataclass(frozen=True)
class Workload:
    images: int
    boxes: int
    categories: int
    captioned_every: int = 1
    distinct_references: int | None = None
    """A small pool of references keeps `prepare` short. It does not change the work of `score`."""

    def write_split(self, folder: Path) -> Path:
        (folder / "images").mkdir(parents=True)
        generator = np.random.default_rng(0)
        for number in range(DISTINCT_IMAGES):
            pixels = generator.integers(256, size=(6, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((WIDTH, HEIGHT)).save(folder / "images" / f"{number}.jpg")
        categories = [Category(_name(number), novel=number % 5 == 0) for number in range(self.categories)]
        write_split_files(folder, categories, self._records(), SplitInfo(generated=True))
        return folder

    def write_submission(self, path: Path, seed: int = 0) -> Path:
        write_predictions(path, ModelInfo(230.0 + seed, 24.0, 2.0), self._predictions(seed))
        return path

    def _records(self) -> Iterator[Record]:
        generator, vocabulary = np.random.default_rng(1), load_rules().tags
        pool = [_caption(generator) for _ in range(self.distinct_references or 5 * self.images)]
        for row in range(self.images):
            count = generator.integers(1, 14)
            columns = generator.integers(self.categories, size=count), _boxes(generator, count).tolist()
            objects = [
                LabelledObject(_name(category), tuple(box), crowd=bool(generator.random() < 0.01))
                for category, box in zip(*columns, strict=True)
            ]
            captions = [pool[number] for number in generator.integers(len(pool), size=5)]
            yield Record(
                f"{row:012d}",
                f"images/{row % DISTINCT_IMAGES}.jpg",
                WIDTH,
                HEIGHT,
                tags={name: _some(labels, generator) for name, labels in vocabulary.items()},
                objects=objects,
                captions=captions if row % self.captioned_every == 0 else None,
            )

    def _predictions(self, seed: int) -> Iterator[Prediction]:
        generator, vocabulary = np.random.default_rng([2, seed]), load_rules().tags
        names = [_name(number) for number in range(self.categories)]
        for record in self._records():
            labels = [names[number] for number in generator.integers(self.categories, size=self.boxes)]
            boxes, scores = _boxes(generator, self.boxes), generator.random(self.boxes) * 0.7
            # Each object gets two near misses or hits, as from a detector.
            for number, found in enumerate(((record.objects or []) * 2)[: self.boxes]):
                x1, y1, x2, y2 = found.bbox_xyxy
                jitter = generator.uniform(-0.15, 0.15, 4) * [x2 - x1, y2 - y1, x2 - x1, y2 - y1]
                labels[number], boxes[number] = found.label, found.bbox_xyxy + jitter
                scores[number] += 0.3
            # Single precision, printed in full, is what models write: 30,000 x 300 boxes then make 1 GB.
            rows = zip(labels, scores.round(4).tolist(), boxes.astype(np.float32).tolist(), strict=True)
            tags = Tags(**{name: _some(choices, generator) for name, choices in vocabulary.items()})
            detections = [Detection(label, score, tuple(box)) for label, score, box in rows]
            yield Prediction(record.image_id, tags, detections, _caption(generator))


def _name(category: int) -> str:
    return f"kind {category}"


def _boxes(generator: np.random.Generator, count: int) -> np.ndarray:
    corners = generator.random((count, 2)) * [WIDTH - 200, HEIGHT - 200]
    return np.hstack([corners, corners + generator.uniform(20, 200, (count, 2))])


def _some(labels: tuple[str, ...], generator: np.random.Generator) -> list[str]:
    return [labels[number] for number in np.flatnonzero(generator.random(len(labels)) < 0.1)]


def _caption(generator: np.random.Generator) -> str:
    draws = generator.random(len(_SLOTS))
    return (
        " ".join(
            words[int(draw * len(words))] for words, draw in zip(_SLOTS, draws, strict=True)
        ).capitalize()
        + "."
    )
