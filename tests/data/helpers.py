import csv
import json
import zlib

import numpy as np
from PIL import Image

from mumu_scoring.rules import load_rules
from mumu_scoring.split import Category, LabelledObject, Record, load_split, write_split_files

RULES = load_rules()
ANIMALS = ["ant", "bee", "cat", "cow", "dog", "eel", "elk", "fox", "hen", "owl"]
SIZES = "--validation", 12, "--public-test", 12, "--private-test", 18


def picture(seed, size=(64, 48)):
    """A smooth random picture. The same seed gives the same picture at every size."""
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    return Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).resize(size, Image.BICUBIC)


def make_images(folder, names, size=(64, 48)):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(name, size).save(folder / name, None if "." in name else "JPEG")
    return folder


def blank_images(folder, sizes):
    """Stand-ins of the right size for photos that the samples do not include."""
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size).save(folder / name)
    return folder


def make_source(folder, rows, categories=()):
    """A split from {picture seed: record fields}."""
    (folder / "images").mkdir(parents=True)
    made = []
    for seed, fields in rows.items():
        fields = dict(fields)
        image = picture(fields.pop("picture", seed), fields.pop("size", (64, 48)))
        image.save(folder / f"images/{seed}.jpg", quality=fields.pop("quality", 90))
        made.append(Record(str(seed), f"images/{seed}.jpg", *image.size, **fields))
    write_split_files(folder, [Category(c) if isinstance(c, str) else c for c in categories], made)
    return folder


def records(folder):
    return {record.image_id: record for record in load_split(folder).records(RULES)}


def verdicts(record):
    return {label: applies for (_, label), applies in record.checked_tags(RULES).items()}


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def problems(folder):
    return json.loads((folder / "import.json").read_text())["problems"]


def written(path, value):
    path.write_text(value if isinstance(value, str) else json.dumps(value), encoding="utf-8")
    return path


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def objects(*labels):
    return [LabelledObject(label, (4, 4, 20, 20)) for label in labels]


def origins(challenge):
    return table(challenge / "organizer/origins.csv")


def novel(challenge, split):
    return {category.name for category in load_split(challenge / split).categories if category.novel}


def public_text(challenge):
    paths = [*challenge.glob("*.*"), *challenge.glob("train/*.*"), *challenge.glob("validation/*.*")]
    return "\n".join(path.read_text() for path in paths).lower()


def public_labels(challenge):
    return " ".join(
        (challenge / name / "annotations.jsonl").read_text() for name in ("train", "validation")
    ).lower()
