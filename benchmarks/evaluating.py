"""How much sooner a second `mumu evaluate` ends, and what `mumu predict` adds to loading the model.

python -m benchmarks.evaluating RUN... --data SPLIT [--out DIR]
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import measure_process, print_table
from mumu_scoring.common.images import find_images

# The model is loaded before the clock starts, so the command's time is all that it adds.
_PREDICT = """
import sys, time
from mumu_baseline.evaluation import running
from mumu_baseline.runs import load_run
pipeline = running.run_pipeline(load_run(sys.argv[1]), {})
print(start := time.process_time())
running.run_pipeline = lambda *arguments: pipeline
from mumu import cli
cli.run(["predict", *sys.argv[1:]])
print(time.process_time() - start)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, help="keep the report here")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "mumu", "evaluate", *arguments.runs, "--data", arguments.data]
        command += ["--skip", "spice,clipscore", "--out", arguments.out or Path(scratch, "report")]
        first, second = (measure_process(command, {"MUMU_CACHE": f"{scratch}/cache"}) for _ in range(2))
        photo = next(iter(find_images(arguments.data).values()))
        call = [sys.executable, "-c", _PREDICT, arguments.runs[0], photo, "--draw", Path(scratch, "drawn")]
        loading, *_, added = measure_process(call).stdout.splitlines()
    print(second.stdout)
    rows = [
        ("first evaluate", first.cpu_s, 1.0),
        ("second evaluate", second.cpu_s, f"{second.cpu_s / first.cpu_s:.3f}"),
        ("imports and loading the model", float(loading), ""),
        ("what predict --draw adds, with one photo", float(added), ""),
    ]
    print_table(("", "CPU seconds", "Share of the first"), rows)


if __name__ == "__main__":
    main()
