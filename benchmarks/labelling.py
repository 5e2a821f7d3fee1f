"""`mumu label` beside a plain transformers loop with the same three teachers, or at two sizes.

    python -m benchmarks.labelling PHOTOS [--count 8]
    python -m benchmarks.labelling PHOTOS --scale 300

The loop takes a photo at a time. It embeds the names once, gives SmolVLM one tile of its own 512 pixels
and not the processor's default of up to 17, and writes nothing. Loading is left out on both sides.
--scale runs the whole command on that many copies and on ten times as many, with tiny random teachers.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from PIL import Image

from benchmarks.measure import measure_process, print_table
from mumu_baseline.classes import embed_texts, general_classes
from mumu_baseline.config import SIGLIP
from mumu_baseline.labelling.labelling import label
from mumu_baseline.labelling.models import CAPTION_PROMPT, DEFAULT_TEACHERS, OWL_VIT, SMOLVLM, open_teachers
from mumu_baseline.labelling.teacher import MIN_SCORE, Question, Task, Wanted
from mumu_scoring.common.images import list_images
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.rules import load_rules
from mumu_scoring.split import Record, write_split_files
from tests.baseline.helpers import save_tiny_teachers

_CAPTION_TOKENS = 36


def _plain_boxes() -> Callable[[Image.Image], object]:
    network = transformers.OwlViTForObjectDetection.from_pretrained(OWL_VIT)
    processor = transformers.AutoImageProcessor.from_pretrained(OWL_VIT)
    names = embed_texts(OWL_VIT, general_classes())[None]

    def boxes(image: Image.Image) -> object:
        grid = network.image_embedder(processor(image, return_tensors="pt")["pixel_values"])[0]
        scores = network.class_predictor(grid.flatten(1, 2), names)[0].sigmoid()
        return network.box_predictor(grid.flatten(1, 2), grid)[scores.amax(dim=2) >= MIN_SCORE].tolist()

    return boxes


def _plain_tags() -> Callable[[Image.Image], object]:
    network = transformers.AutoModel.from_pretrained(SIGLIP)
    processor = transformers.AutoImageProcessor.from_pretrained(SIGLIP)
    names = embed_texts(SIGLIP, ["beach", "forest"])
    return lambda image: network.get_image_features(**processor(image, return_tensors="pt"))[1] @ names.T


def _plain_caption() -> Callable[[Image.Image], object]:
    network = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": CAPTION_PROMPT}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    def caption(image: Image.Image) -> object:
        inputs = processor(text=[text], images=[[image]], do_image_splitting=False, return_tensors="pt")
        return processor.batch_decode(network.generate(**inputs, max_new_tokens=_CAPTION_TOKENS))

    return caption


def _write_copies(photos: Sequence[Path], count: int, folder: Path) -> Path:
    """A few bytes after its end make each a new photo, which no cache knows."""
    (folder / "images").mkdir(parents=True)
    records = []
    for number in range(count):
        photo = photos[number % len(photos)]
        name = f"images/{number}{photo.suffix}"
        (folder / name).write_bytes(photo.read_bytes() + os.urandom(8))
        with Image.open(photo) as image:
            records.append(Record(str(number), name, *image.size))
    write_split_files(folder, [], records)
    return folder


def _own_cache(folder: Path) -> None:
    """Only the names' embeddings are shared with the user's."""
    (names := cache_folder() / "class-embeddings").mkdir(parents=True, exist_ok=True)
    (folder / "cache").mkdir()
    (folder / "cache" / names.name).symlink_to(names)
    os.environ["MUMU_CACHE"] = str(folder / "cache")


def _cpu_seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.process_time()
    with torch.inference_mode():
        work(*arguments, **options)
    return time.process_time() - start


def compare(photos: Sequence[Path], folder: Path) -> None:
    _own_cache(folder)
    split, rows = _write_copies(photos, len(photos), folder / "split"), []
    plain: dict[Task, Callable] = {"boxes": _plain_boxes, "tags": _plain_tags, "caption": _plain_caption}
    for task, option in zip(plain, ("boxes", "tags", "captions"), strict=True):
        wanted = Wanted(load_rules(), [], False, MIN_SCORE)
        teacher = open_teachers({task: DEFAULT_TEACHERS[task]}, wanted, sandbox=True)[task]
        list(teacher.answers([Question("", str(photos[0]), (1, 1), (task,))]))
        ours = _cpu_seconds(label, split, folder / option, **{option: teacher})
        one = plain[task]()
        _cpu_seconds(one, Image.open(photos[0]).convert("RGB"))
        theirs = _cpu_seconds(list, (one(Image.open(photo).convert("RGB")) for photo in photos))
        rows.append((option, theirs / len(photos), ours / len(photos)))
    rows.append(("all three", sum(row[1] for row in rows), sum(row[2] for row in rows)))
    header = "CPU seconds a photo", "Plain loop", "mumu label", "Ratio"
    print_table(header, [(*row, row[1] / row[2]) for row in rows])


def scale(photos: Sequence[Path], count: int, folder: Path) -> None:
    os.environ["MUMU_CACHE"] = str(folder / "cache")
    teachers, rows = save_tiny_teachers(folder / "teachers"), []
    embed_texts(teachers["boxes"], general_classes())
    options = "--boxes", teachers["boxes"], "--tags", teachers["tags"], "--captions", teachers["caption"]
    for size in (count, 10 * count):
        split = _write_copies(photos, size, folder / str(size))
        command = sys.executable, "-m", "mumu", "label", split, *options, "--out", folder / f"labelled-{size}"
        measured = measure_process(command)
        rows.append((size, measured.cpu_s, measured.peak_gb))
    print_table(("Photos", "CPU seconds", "Peak GB"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--scale", type=int)
    arguments = parser.parse_args()
    photos = list_images(arguments.photos)
    with TemporaryDirectory() as folder:
        if arguments.scale:
            scale(photos, arguments.scale, Path(folder))
        else:
            compare(photos[: arguments.count], Path(folder))


if __name__ == "__main__":
    main()
