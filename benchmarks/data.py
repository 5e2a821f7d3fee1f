"""Imports and splits generated annotations and hashes, at a tenth of the size and then at the full size.

    python -m benchmarks.data [--images 1200000] [--boxes 10000000] [--folder DIR]

The images are tiny files, and their perceptual hashes are generated, so decoding is left out.
All else is real: parsing, finding and linking files, the search for copies, and writing the four splits.
"""

import argparse
import csv
import hashlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import Measurement, measure_process, print_table
from mumu_data.fingerprints import CONTENT_BYTES, Fingerprint
from mumu_data.importers.coco import read_coco
from mumu_data.importers.image_folder import ImageFolder
from mumu_data.importers.writer import write_import
from mumu_data.splitting.near_hashes import RADIUS
from mumu_scoring.rules import load_rules

FULL_IMAGES = 1_200_000
CATEGORIES = 365
COPY_EVERY = 100
"""Each image whose number this divides has a near copy in the next one."""
FILES_IN_A_FOLDER = 10_000


def generate(folder: Path, images: int, boxes: int) -> None:
    tiny = io.BytesIO()
    Image.new("RGB", (16, 12)).save(tiny, "JPEG")
    for number in range(images):
        path = folder / "images" / _file_name(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(tiny.getvalue() + str(number).encode())
    rng = np.random.default_rng(0)
    with (folder / "instances.json").open("w") as file:
        listed = (
            f'{{"id":{n},"file_name":"{_file_name(n)}","width":640,"height":480}}' for n in range(images)
        )
        file.write(f'{{"images":[{",".join(listed)}],"annotations":[')
        for start in range(0, boxes, 100_000):
            count = min(100_000, boxes - start)
            owners, labels = rng.integers(images, size=count), rng.integers(CATEGORIES, size=count)
            corners = rng.integers(100, 23_000, (count, 4)) / 100
            rows = zip(range(start, boxes), owners.tolist(), labels.tolist(), corners.tolist(), strict=False)
            annotations = (
                f'{{"id":{n},"image_id":{image},"category_id":{label},"bbox":{box},"iscrowd":0,"area":1.5}}'
                for n, image, label, box in rows
            )
            file.write("," * bool(start) + ",".join(annotations))
        categories = (f'{{"id":{n},"name":"thing{n}"}}' for n in range(CATEGORIES))
        file.write(f'],"categories":[{",".join(categories)}]}}')


def _file_name(number: int) -> str:
    return f"{number // FILES_IN_A_FOLDER}/{number}.jpg"


def _generated_fingerprint(path: str) -> Fingerprint:
    number = int(path.rpartition("/")[2].removesuffix(".jpg"))
    is_copy = number % COPY_EVERY == 1
    noise, look = (hashlib.blake2b(str(n).encode()).digest() for n in (number, number - is_copy))
    flipped = sum({1 << (byte % 64) for byte in noise[-RADIUS:]}) if is_copy else 0
    coarse = (int.from_bytes(look[16:24]) ^ flipped).to_bytes(8)
    content = hashlib.sha256(Path(path).read_bytes()).digest()[:CONTENT_BYTES]
    return Fingerprint(content, coarse, coarse, look[24:56], 640, 480, 1)


def import_generated(folder: Path) -> None:
    write_import(
        lambda report: read_coco(report, instances=folder / "instances.json"),
        ImageFolder(folder / "images"),
        folder / "source",
        load_rules(),
        inspect=_generated_fingerprint,
    )


def check_copies(folder: Path, images: int) -> None:
    with (folder / "challenge/organizer/origins.csv").open() as file:
        splits = {int(row[3]): row[0] for row in csv.reader(file) if row[3].isdecimal()}
    parted = sum(splits[n] != splits[n + 1] for n in range(0, images - 1, COPY_EVERY))
    if parted or len(splits) != images:
        sys.exit(f"{parted} planted copies were parted, and {images - len(splits)} images were lost.")


def run(parent: Path | None, images: int, boxes: int, *, with_peer: bool) -> dict[str, Measurement]:
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder = Path(name)
        generate(folder, images, boxes)
        split = (
            "data",
            "split",
            folder / "source",
            "--out",
            folder / "challenge",
            "--scale",
            images / FULL_IMAGES,
        )
        figures = {
            "import": measure_process([sys.executable, "-m", "benchmarks.data", "--import-only", folder]),
            "split": measure_process([sys.executable, "-m", "mumu", *split]),
        }
        check_copies(folder, images)
        if with_peer:
            load = "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])"
            figures["pycocotools, loading only"] = measure_process(
                [sys.executable, "-c", load, folder / "instances.json"]
            )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=FULL_IMAGES)
    parser.add_argument("--boxes", type=int, default=10_000_000)
    parser.add_argument("--folder", type=Path, help="Where to keep the scratch files, about 9 GB.")
    parser.add_argument("--import-only", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.import_only:
        import_generated(options.import_only)
        return
    tenth = run(options.folder, options.images // 10, options.boxes // 10, with_peer=True)
    full = run(options.folder, options.images, options.boxes, with_peer=False)
    print_table(
        ("Images", "Step", "Wall s", "CPU s", "Peak GB"),
        [
            (f"{images:,}", step, figure.wall_s, figure.cpu_s, figure.peak_gb)
            for images, figures in ((options.images // 10, tenth), (options.images, full))
            for step, figure in figures.items()
        ],
    )
    for unit in ("wall_s", "cpu_s"):
        small, large = (getattr(f["import"], unit) + getattr(f["split"], unit) for f in (tenth, full))
        print(f"Ten times the rows cost {large / small:.1f} times the {unit.removesuffix('_s')} time.")
    ours, peer = tenth["import"], tenth["pycocotools, loading only"]
    print(
        f"Import against the peer: {ours.cpu_s / peer.cpu_s:.1f} times the CPU, "
        f"{ours.peak_gb / peer.peak_gb:.2f} the memory."
    )
    print("Every planted copy stayed with its original.")


if __name__ == "__main__":
    main()
