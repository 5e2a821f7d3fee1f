"""How long a large split takes to give its first batch, and how much memory, beside parsing it into a list.

    python -m benchmarks.training_start --rows 1200000

The rows are generated: a third each with tags, with eight boxes and with two captions. No model is loaded.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measure import measure_process, print_table
from mumu_scoring.common.progress import no_progress
from mumu_scoring.rules import load_rules
from mumu_scoring.split import ANNOTATIONS_FILE, Category, LabelledObject, Record, write_split_files

_CATEGORIES = [Category(f"thing {number}") for number in range(365)]


def _records(rows: int) -> Iterator[Record]:
    scenes = load_rules().tags["scene"]
    for row in range(rows):
        record = Record(f"{row:016x}", f"images/{row:016x}.jpg", 640, 480, source=f"source {row % 7}")
        if row % 3 == 0:
            record.tags = {"scene": [scenes[row % len(scenes)]]}
        elif row % 3 == 1:
            names = (_CATEGORIES[(row + place) % len(_CATEGORIES)].name for place in range(8))
            record.objects = [LabelledObject(name, (10.5, 20.25, 110.5, 220.75)) for name in names]
        else:
            record.captions = [f"A photo of thing {row} that stands on a table in a room."] * 2
        yield record


def _first_batch(folder: Path) -> None:
    from mumu_baseline.config import load_config
    from mumu_baseline.training.mixing import Schedule
    from mumu_baseline.training.starting import open_data

    imported_gb, start, cpu = (
        psutil.Process().memory_info().rss / 2**30,
        time.perf_counter(),
        time.process_time(),
    )
    config = load_config()
    data = open_data(config, folder, None, load_rules(), no_progress)
    for draw in next(iter(Schedule(data.pools, config.train, range(1)))):
        data.index.record(draw.row)
    print(json.dumps([time.perf_counter() - start, time.process_time() - cpu, imported_gb]))


def _into_list(folder: Path) -> None:
    imported_gb, start, cpu = (
        psutil.Process().memory_info().rss / 2**30,
        time.perf_counter(),
        time.process_time(),
    )
    with (folder / ANNOTATIONS_FILE).open() as file:
        _rows = list(map(json.loads, file))
    print(json.dumps([time.perf_counter() - start, time.process_time() - cpu, imported_gb]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_200_000)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        {"baseline": _first_batch, "list": _into_list}[arguments.child[0]](Path(arguments.child[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        write_split_files(Path(folder), _CATEGORIES, _records(arguments.rows))
        rows = []
        for title, way in (
            ("json.loads into a list", "list"),
            ("first start", "baseline"),
            ("later starts", "baseline"),
        ):
            command = [sys.executable, "-m", "benchmarks.training_start", "--child", way, folder]
            measured = measure_process(command, {"MUMU_CACHE": f"{folder}/cache"})
            wall, cpu, imported_gb = json.loads(measured.stdout)
            rows.append((title, wall, cpu, measured.peak_gb - imported_gb, rows[0][2] / cpu if rows else 1.0))
    print(f"{arguments.rows:,} generated rows. Imports are not counted.")
    print_table(("Way", "Wall s", "CPU s", "Peak GB", "CPU ratio"), rows)


if __name__ == "__main__":
    main()
