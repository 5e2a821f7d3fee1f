"""What decoding JPEGs at a fraction of their size does to a run's scores, and the time that it saves.

    python -m benchmarks.jpeg_draft RUN SPLIT

It lifts the limit of 2 megapixels, so that a run with a small image size can show this on small photos.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from PIL import Image

from benchmarks.measure import print_table
from mumu.ablation.gains import PairedScorer
from mumu_baseline.evaluation.running import answers, run_pipeline
from mumu_baseline.runs import load_run
from mumu_baseline.runtime import images
from mumu_baseline.runtime.settings import Architecture
from mumu_scoring import prepare_reference
from mumu_scoring.common.images import find_images
from mumu_scoring.metrics.totals import SCORE_NAMES
from mumu_scoring.reference.stored import SKIPPABLE

_LEAST_PIXELS = {"Whole": math.inf, "Draft": 0}
_CAMERA_SIZE = (4032, 3024)
_TIMED_READS = 20


def _is_reduced(path: Path, size: int) -> bool:
    image, geometry = images.open_upright(path, size)
    return image.width * image.height < geometry.width * geometry.height


def _read_ms(path: Path, architecture: Architecture) -> float:
    start = time.process_time()
    for _ in range(_TIMED_READS):
        images.to_pixels(images.open_upright(path, architecture.image_size)[0], architecture)
    return 1000 * (time.process_time() - start) / _TIMED_READS


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=load_run)
    parser.add_argument("split", type=Path)
    arguments = parser.parse_args()
    pipeline, photos = run_pipeline(arguments.run, {}), find_images(arguments.split)
    architecture, found, times = pipeline.settings.architecture, {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        large = Path(scratch, "large.jpg")
        Image.open(next(iter(photos.values()))).resize(_CAMERA_SIZE).save(large, quality=95)
        for way, least in _LEAST_PIXELS.items():
            with patch.object(images, "_LARGE_PHOTO", least):
                found[way], times[way] = list(answers(pipeline, photos)), _read_ms(large, architecture)
                reduced = sum(_is_reduced(path, architecture.image_size) for path in photos.values())
            print(
                f"{way}: {reduced} of {len(photos)} images reduced. 12 megapixels take {times[way]:.0f} ms."
            )
        reference = prepare_reference(arguments.split, Path(scratch, "reference"), skip=SKIPPABLE)
        scorer = PairedScorer(reference, None, SKIPPABLE)
        scores = scorer.score(found["Whole"], SKIPPABLE).scores
        gains = scorer.gains(found["Draft"], found["Whole"])
    rows = [
        [SCORE_NAMES[name], scores[name], each.value, each.low, each.high] for name, each in gains.items()
    ]
    print_table(["Score", "Whole", "Gain of the draft", "From", "To"], rows)


if __name__ == "__main__":
    main()
