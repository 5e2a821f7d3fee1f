"""False alarms and power of the audit's test, on generated labels and a simulated model."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.measure import print_table
from benchmarks.workload import Workload
from mumu_scoring import Prediction, Tags, prepare_reference
from mumu_scoring.reproduction.permutation import PooledSets, ScoredSet, allowed_drops
from mumu_scoring.rules import rules_with
from mumu_scoring.scoring import score_validated
from mumu_scoring.split import Category, Record, write_split_files
from mumu_scoring.submission.columns import collect

TASKS = ["tagging", "detection", "captioning"]
CATEGORIES = 365
RULES = rules_with({"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}})


def examples(count: int) -> Iterator[tuple[Record, Prediction]]:
    """Each image is labelled for one task. The model knows the tags of half of them."""
    workload, generator = Workload(count, boxes=20, categories=CATEGORIES), np.random.default_rng(0)
    for row, (record, prediction) in enumerate(
        zip(workload._records(), workload._predictions(0), strict=True)
    ):
        prediction = replace(prediction, tags=Tags(**record.tags)) if generator.random() < 0.5 else prediction
        unlabelled = {
            name: None for task, name in enumerate(("tags", "objects", "captions")) if task != row % 3
        }
        yield replace(record, **unlabelled), prediction


def scored_set(pairs: list[tuple[Record, Prediction]], folder: Path) -> ScoredSet:
    Workload(0, 0, 0).write_split(folder / "split")
    categories = [Category(f"kind {number}", novel=number % 15 == 0) for number in range(CATEGORIES)]
    write_split_files(folder / "split", categories, (record for record, _ in pairs))
    reference = prepare_reference(folder / "split", folder / "ref", rules=RULES, skip=("spice", "clipscore"))
    submission = collect(prediction for _, prediction in pairs)
    return ScoredSet(submission, reference, score_validated(submission, reference))


def fitted(test: ScoredSet, records: list[Record], share: float) -> ScoredSet:
    """The model has learned the tags of this share of the test images."""
    known = {
        record.image_id: Tags(**record.tags)
        for record in records[: round(share * len(records))]
        if record.tags
    }
    predictions = test.submission.predictions()
    submission = collect(replace(each, tags=known.get(each.image_id, each.tags)) for each in predictions)
    return ScoredSet(submission, test.reference, score_validated(submission, test.reference))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test", type=int, default=30_000)
    parser.add_argument("--audit", type=int, nargs="+", default=[1000, 3000, 10_000])
    parser.add_argument("--rounds", type=int, default=8, help="each has 250 honest draws")
    arguments = parser.parse_args()
    pairs, rows = examples(arguments.test + sum(arguments.audit)), []
    with tempfile.TemporaryDirectory() as scratch:
        test_pairs = list(islice(pairs, arguments.test))
        test = scored_set(test_pairs, Path(scratch, "test"))
        cheat = fitted(test, [record for record, _ in test_pairs], 0.2)
        print("Test scores:", test.result.rounded, "Fitted to a fifth: A =", cheat.result.rounded["tagging"])
        for size in arguments.audit:
            audit = scored_set(list(islice(pairs, size)), Path(scratch, str(size)))
            start = time.process_time()
            pooled = PooledSets(test, audit)
            thresholds, seconds = pooled.thresholds(TASKS), time.process_time() - start
            rounds = [pooled.chance_drops(seed) for seed in range(1, arguments.rounds + 1)]
            drops = {task: np.concatenate([each[task] for each in rounds]) for task in TASKS}
            alarms = np.any([drops[task] > thresholds[task] for task in TASKS], axis=0).mean()
            # A gain on the test set adds to the drop, and is found unless chance takes this much away.
            gains = [thresholds[task] - np.percentile(drops[task], 10) for task in TASKS]
            drop = cheat.result.scores["tagging"] - audit.result.scores["tagging"]
            is_found = drop > allowed_drops(cheat, audit, TASKS)["tagging"]
            rows.append((str(size), 100 * alarms, *gains, str(is_found), seconds))
    gained = (f"{task}: gain found 9 times in 10" for task in TASKS)
    print_table(("Audit images", "False alarms, %", *gained, "Fitted model found", "CPU s"), rows)


if __name__ == "__main__":
    main()
