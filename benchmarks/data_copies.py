"""Plants copies of real photos, and counts how many the perceptual hashes find.

python -m benchmarks.data_copies FOLDER_OF_DISTINCT_PHOTOS
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import print_table
from mumu_data.fingerprints import FINE_RADIUS, FINGERPRINT, Fingerprint, take_fingerprint
from mumu_data.splitting.near_hashes import RADIUS
from mumu_scoring.common.images import find_images

COPIES = ((1.0, 75), (1.0, 20), (1.6, 85), (0.78, 75), (0.5, 60), (0.25, 75))
"""The scale and the JPEG quality of each kind of copy."""


def _row(path: Path) -> bytes:
    fingerprint = take_fingerprint(str(path))
    if not isinstance(fingerprint, Fingerprint):
        raise SystemExit(f"{path}: {fingerprint}")
    return fingerprint.packed()


def _copy_row(path: Path, scale: float, quality: int, scratch: Path) -> bytes:
    with Image.open(path) as image:
        size = round(image.width * scale), round(image.height * scale)
        image.convert("RGB").resize(size, Image.Resampling.BILINEAR).save(scratch, "JPEG", quality=quality)
    return _row(scratch)


def _summary(name: str, first: np.ndarray, second: np.ndarray) -> tuple[object, ...]:
    coarse = np.bitwise_count(first["coarse"] ^ second["coarse"])
    fine = np.bitwise_count(first["fine"] ^ second["fine"]).sum(axis=1)
    together = coarse <= RADIUS
    bits = f"{coarse.min()} to {coarse.max()}", f"{fine.min()} to {fine.max()}"
    return name, len(coarse), together.sum(), (together & (fine <= FINE_RADIUS)).sum(), *bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    paths = list(find_images(parser.parse_args().folder).values())[:2000]
    start = time.process_time()
    originals = np.frombuffer(b"".join(map(_row, paths)), FINGERPRINT)
    print(
        f"Reading and hashing takes {(time.process_time() - start) / len(paths) * 1000:.1f} CPU ms an image."
    )
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for scale, quality in COPIES:
            copies = b"".join(_copy_row(path, scale, quality, Path(folder, "copy.jpg")) for path in paths)
            rows.append(
                _summary(f"scale {scale}, quality {quality}", originals, np.frombuffer(copies, FINGERPRINT))
            )
    first, second = np.triu_indices(len(paths), 1)
    rows.append(_summary("different photos", originals[first], originals[second]))
    print_table(("Pairs", "Count", "Kept together", "May merge", "Bits of 64", "Bits of 256"), rows)


if __name__ == "__main__":
    main()
