"""What --teacher adds, when half of the photos lack boxes and the others lack captions.

    python -m benchmarks.pseudo_labels BENCHMARK --out DIR [--config mobile] [--box-scores 0.3,1]

BENCHMARK is the folder of `benchmarks.open_vocabulary`, whose run is the teacher. A box score of 1 teaches
captions alone. A repeated call goes on where it was.
"""

import argparse
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.open_vocabulary import in_place, write_variant
from mumu.ablation.gains import DETECTION_SCORES, PairedScorer
from mumu.ablation.study import Study
from mumu.console import show_notices, show_progress
from mumu_baseline.config import changed, load_config, parse_changes
from mumu_baseline.evaluation.splits import predict_split
from mumu_baseline.runs import Run
from mumu_baseline.training.loop import train
from mumu_scoring import prepare_reference
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.metrics.totals import SCORE_NAMES
from mumu_scoring.reference.stored import SKIPPABLE
from mumu_scoring.split import Record, Split, load_split

_SCORES = (*DETECTION_SCORES, "cider")


def _photos(split: Split) -> list[Record]:
    return [in_place(split, record) for record in split.records() if record.captions]


def _halved(split: Split, folder: Path) -> Split:
    photos = _photos(split)
    for photo in photos[::2]:
        photo.captions = None
    for photo in photos[1::2]:
        photo.objects = photo.covers = photo.absent = photo.partial = None
    return write_variant(split, photos, folder)


def print_gains(runs: dict[str, Run], split: Split, folder: Path, progress: Progress) -> None:
    """The first run's scores, and what each of the others adds to them."""
    split = write_variant(split, _photos(split), folder)
    reference = prepare_reference(folder, folder.with_name(f"{folder.name}-reference"), skip=SKIPPABLE)
    scorer, found = PairedScorer(reference, None, SKIPPABLE), {}
    for name, run in runs.items():
        (found[name],) = predict_split(run, split, [run.config.predict], progress=progress)
    first, *others = found
    scores = scorer.score(found[first], SKIPPABLE).scores
    rows: list[list[object]] = [[first, *(scores[each] for each in _SCORES)]]
    for name in others:
        gains = map(scorer.gains(found[name], found[first]).get, _SCORES)
        rows.append([name, *(f"{g.value:+.2f} [{g.low:.2f}, {g.high:.2f}]" if g else "=" for g in gains)])
    print_table([folder.name.capitalize(), *(SCORE_NAMES[each] for each in _SCORES)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--config", default="mobile")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in `mumu train`")
    parser.add_argument("--box-scores", default="0.3,1", help="values of train.pseudo_box_score")
    arguments = parser.parse_args()
    show_notices()
    out, data, teacher = arguments.out, arguments.benchmark / "data", arguments.benchmark / "run"
    config = load_config(arguments.config, changes=parse_changes(["train.tasks.tags=0", *arguments.set]))
    with show_progress() as progress, Study.claim(out, [arguments.benchmark]):
        training = _halved(load_split(data / "train"), out / "train").folder
        given = {"validation": data / "validation", "progress": progress}
        runs = {"Own labels": train(config, training, out / "alone", **given)}
        for score in map(float, arguments.box_scores.split(",")):
            taught = changed(config, {"train": {"pseudo_box_score": score}})
            run = train(taught, training, out / f"taught-{score:g}", teacher=teacher, **given)
            runs[f"Taught, boxes from {score:g}"] = run
        for name in ("validation", "test"):
            print_gains(runs, load_split(data / name), out / name, progress)


if __name__ == "__main__":
    try:
        main()
    except MumuError as error:
        raise SystemExit(f"Error: {error}") from None
