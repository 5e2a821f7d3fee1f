"""What a split's fingerprint costs on every start, against one `stat` of each image.

The images are files of a few bytes, so the first call's time leaves out the reading of real photos.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import print_table
from mumu_scoring.split import Record, load_split, write_split_files


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=120_000)
    names = [f"{number:016x}.jpg" for number in range(parser.parse_args().images)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["MUMU_CACHE"] = str(folder / "cache")
        paths = [f"{folder}/{name}" for name in names]
        for path in paths:
            Path(path).write_text(path[-20:])
        write_split_files(folder, [], (Record(name, name, 1, 1) for name in names))
        time.sleep(2)  # A younger file is not remembered.
        split = load_split(folder)
        times = {
            "stat alone": cpu_seconds(lambda: sum(status.st_size for status in map(os.stat, paths))),
            "first fingerprint": cpu_seconds(split.fingerprint),
            "later fingerprints": cpu_seconds(split.fingerprint),
        }
        cache_mb = sum(file.stat().st_size for file in (folder / "cache").iterdir()) / 2**20
    rows = [(work, seconds, seconds / times["stat alone"]) for work, seconds in times.items()]
    print_table(("Work", "CPU s", "Ratio"), rows)
    print(f"The cache holds {cache_mb:.0f} MB.")


if __name__ == "__main__":
    main()
