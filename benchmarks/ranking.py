"""`mumu rank` with its scores in the cache, against the first run, which scores every team."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure_process, print_table
from benchmarks.workload import Workload
from mumu_scoring import prepare_reference
from mumu_scoring.rules import rules_with


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--teams", type=int, default=10)
    arguments = parser.parse_args()
    workload = Workload(arguments.images, boxes=100, categories=365)
    rules = rules_with({"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        split = workload.write_split(folder / "split")
        prepare_reference(split, folder / "reference", rules=rules, skip=("spice", "clipscore"))
        teams = [
            workload.write_submission(folder / f"team{seed}.json", seed) for seed in range(arguments.teams)
        ]
        command = [sys.executable, "-m", "mumu", "rank", *teams, "--reference", folder / "reference"]
        command += ["--out", folder / "out", "--cache", folder / "cache"]
        runs = {"score and rank": measure_process(command), "rank, once scored": measure_process(command)}
    rows = [(name, run.wall_s, run.cpu_s, run.peak_gb) for name, run in runs.items()]
    print_table(("Work", "Wall s", "CPU s", "Peak GB"), rows)
    print("Target once scored, with 1,000 resamples: 120 s on 2 cores.")


if __name__ == "__main__":
    main()
