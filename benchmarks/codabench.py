"""The CPU time of the bundle's scoring job, in a sealed phase and for the slowest upload to a scored one."""

import argparse
import sys
import tempfile
from pathlib import Path

import msgspec

from benchmarks.measure import measure_process, print_table
from benchmarks.scoring_scale import WORST_BOXES, WORST_CAPTIONS, random_clip_rules
from benchmarks.workload import Workload
from mumu.bundle.kit import rules_file
from mumu.bundle.time_limit import estimated_cpu_s
from mumu_scoring import load_rules, prepare_reference
from mumu_scoring.common.codabench_worker import SEALED_IDS, SEALED_RULES
from mumu_scoring.common.project_files import project_file
from mumu_scoring.split import load_split
from tests.scoring.samples import PACKAGE_FILES


def write_upload(folder: Path, workload: Workload) -> Path:
    for name, content in PACKAGE_FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return workload.write_submission(folder / "predictions.json")


def job_cpu_s(folder: Path) -> float:
    program = project_file("scoring_program/score.py")
    return measure_process([sys.executable, program, folder, folder / "output"]).cpu_s


def sealed(folder: Path, images: int) -> float:
    write_upload(folder / "res", Workload(images, 300, 1203, distinct_references=50))
    (folder / "ref").mkdir()
    (folder / "ref" / SEALED_IDS).write_text("".join(f"{row:012d}\n" for row in range(images)))
    (folder / "ref" / SEALED_RULES).write_bytes(rules_file(load_rules()))
    return job_cpu_s(folder)


def slowest(folder: Path, images: int) -> tuple[float, float]:
    """The CPU time, and what the bundle allows for it."""
    workload = Workload(images, 300, 3, captioned_every=3, distinct_references=20)
    split, rules = workload.write_split(folder / "split"), random_clip_rules(folder)
    prepare_reference(split, folder / "ref", rules=rules)
    path = write_upload(folder / "res", workload)
    document = msgspec.json.decode(path.read_bytes())
    for row, prediction in enumerate(document["predictions"]):
        WORST_BOXES["unknown keys"](prediction, row)
        WORST_CAPTIONS["the slowest captions"](prediction, row)
    path.write_bytes(msgspec.json.encode(document))
    return job_cpu_s(folder), estimated_cpu_s(load_split(split), rules)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sealed-images", type=int, default=20_000)
    parser.add_argument("--scored-images", type=int, default=1200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            ("scored", arguments.scored_images, *slowest(Path(scratch, "scored"), arguments.scored_images)),
            ("sealed", arguments.sealed_images, sealed(Path(scratch, "sealed"), arguments.sealed_images), ""),
        ]
    print_table(("Phase", "Images", "CPU s", "Estimated s"), rows)


if __name__ == "__main__":
    main()
