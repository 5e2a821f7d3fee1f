"""Validation, A, B and CIDEr: `mumu score` against the usual stack, on the same input in the same run."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure_process, print_table
from benchmarks.workload import Workload
from mumu_scoring import prepare_reference
from mumu_scoring.common.atomic import write_json
from mumu_scoring.submission.schema import json_schema


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--boxes", type=int, default=100)
    parser.add_argument("--categories", type=int, default=365)
    workload = Workload(**vars(parser.parse_args()))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        split = workload.write_split(folder / "split")
        predictions = workload.write_submission(folder / "predictions.json")
        reference = prepare_reference(split, folder / "reference", skip=("spice", "clipscore"))
        write_json(folder / "schema.json", json_schema(reference.rules))
        stages = [sys.executable, "-m", "benchmarks.scoring_stages"]
        usual = measure_process([*stages, "usual", folder])
        our_stages = json.loads(measure_process([*stages, "ours", folder]).stdout)["stages"]
        ours = measure_process(
            [
                sys.executable,
                "-m",
                "mumu",
                "score",
                predictions,
                "--reference",
                reference.folder,
                "--out",
                folder,
            ]
        )
        our_scores = json.loads((folder / "details.json").read_text())["scores"]
    theirs = json.loads(usual.stdout)
    rows = [
        (name, seconds, our_stages[name][0], seconds / our_stages[name][0], peak, our_stages[name][1])
        for name, (seconds, peak) in theirs["stages"].items()
    ]
    rows.append(
        ("whole process", usual.wall_s, ours.wall_s, usual.wall_s / ours.wall_s, usual.peak_gb, ours.peak_gb)
    )
    rows.append(("its CPU time", usual.cpu_s, ours.cpu_s, usual.cpu_s / ours.cpu_s, "", ""))
    print_table(("Stage", "Usual s", "MUMU s", "Ratio", "Usual peak GB", "MUMU peak GB"), rows)
    difference = max(abs(score - our_scores[name]) for name, score in theirs["scores"].items())
    print(
        f"Largest difference in A, B and CIDEr: {difference:.1e} points. Target for the whole process: 25x."
    )
    if not difference < 1e-7:
        sys.exit("The scores disagree.")


if __name__ == "__main__":
    main()
