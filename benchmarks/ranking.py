"""`mumu rank` as its cache fills, and against another checkout's in the same run."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, measure_process, print_table
from benchmarks.workload import Workload
from mumu_scoring import prepare_reference
from mumu_scoring.rules import rules_with

_SOURCE_FOLDERS = (".", "scoring_program", "ingestion_program", "data", "baseline", "tracks")


def rank(folder: Path, teams: list[Path], *options: str, checkout: Path | None = None) -> Measurement:
    own = folder / ("peer" if checkout else "own")
    command = [sys.executable, "-P", "-m", "mumu", "rank", *teams, "--reference", folder / "reference"]
    command += ["--out", own / "out", "--cache", own / "cache", "--json", *options]
    path = os.pathsep.join(str(checkout / name) for name in _SOURCE_FOLDERS) if checkout else None
    return measure_process(command, {"PYTHONPATH": path} if path else None)


def intervals(run: Measurement) -> list[Any]:
    rows = json.loads(run.stdout)["ranking"]
    return [(row["team"], row["intervals"], row["lead"] and row["lead"]["interval"]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"images": 5000, "teams": 10, "boxes": 100, "categories": 365}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--peer", type=Path, help="a checkout of another version of MUMU")
    parser.add_argument(
        "--without-captions", action="store_true", help="spares a start of Java for each team"
    )
    arguments = parser.parse_args()
    every = max(1, arguments.images // 5000)
    workload = Workload(arguments.images, arguments.boxes, arguments.categories, captioned_every=every)
    rules = rules_with({"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}})
    if arguments.without_captions:
        rules = rules_with({"weights": {"tagging": 0.5, "detection": 0.5, "captioning": 0}})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        split = workload.write_split(folder / "split")
        prepare_reference(split, folder / "reference", rules=rules, skip=("spice", "clipscore"))
        teams = [
            workload.write_submission(folder / f"team{seed}.json", seed) for seed in range(arguments.teams)
        ]
        runs = {}
        if arguments.peer:
            rank(folder, teams, "--resamples", "20", checkout=arguments.peer)
            runs["the peer resamples every team"] = peer = rank(folder, teams, checkout=arguments.peer)
        runs["score, with 20 resamples"] = rank(folder, teams, "--resamples", "20")
        runs["resample every team"] = own = rank(folder, teams)
        runs["nothing new"] = rank(folder, teams)
    rows = [(name, run.wall_s, run.cpu_s, run.peak_gb) for name, run in runs.items()]
    print_table(("Work", "Wall s", "CPU s", "Peak GB"), rows)
    if arguments.peer:
        same = "the same" if intervals(own) == intervals(peer) else "NOT the same"
        print(f"The peer takes {peer.cpu_s / own.cpu_s:.1f}x the CPU time. The intervals are {same}.")


if __name__ == "__main__":
    main()
