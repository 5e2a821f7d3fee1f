"""Whether `mumu rank` takes two honest fine-tunings of one baseline for copies."""

import argparse
from pathlib import Path

from benchmarks.measure import print_table
from mumu.ranking.copies import Sketch, copied_parts, found_boxes
from mumu.ranking.rank import RankingOptions, rank_submissions
from mumu.ranking.score_cache import ScoreCache
from mumu_baseline import load_config, pack, train
from mumu_baseline.config import parse_changes
from mumu_scoring import prepare_reference
from mumu_scoring.rules import rules_with

RULES = rules_with({"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}})
SEEDS = (1, 2)


def likeness(one: Sketch, other: Sketch) -> tuple[str, str]:
    boxes = max(found_boxes(a, b, len(a.captions))[1].mean() for a, b in ((one, other), (other, one)))
    return f"{(one.captions == other.captions).mean():.0%}", f"{boxes:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("challenge", type=Path, help="what `mumu data split` wrote")
    parser.add_argument("--config", default="mobile")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=10, help="the length of a fine-tuning")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-3, 1e-4, 1e-5], help="of the heads")
    parser.add_argument("--out", type=Path, default=Path("outputs/fine-tunings"))
    arguments = parser.parse_args()
    challenge, out = arguments.challenge, arguments.out

    def submission(name: str, *changes: str, init: Path | None = None) -> Path:
        config = load_config(arguments.config, changes=parse_changes([*arguments.set, *changes]))
        if not (path := out / f"{name}.zip").exists():
            train(config, challenge / "train", out / name, validation=challenge / "validation", init=init)
            pack(out / name, challenge / "private_test", path)
        return path

    reference = prepare_reference(challenge / "private_test", out / "reference", rules=RULES, hidden=True)
    cache, baseline, rows = ScoreCache(out / "cache", reference), submission("baseline"), []
    options = RankingOptions(cache.folder, resamples=20, baselines=[baseline])
    for rate in arguments.rates:
        tuning = f"train.steps={arguments.steps}", f"train.head_learning_rate={rate:f}"
        pair = [submission(f"{rate:g}-{n}", *tuning, f"train.seed={n}", init=out / "baseline") for n in SEEDS]
        uploads = rank_submissions(pair, reference, options).uploads
        is_flagged = any(one.id.startswith("same_") for upload in uploads for one in upload.questions)
        one, other = (cache.sketch(upload.sha256) for upload in uploads)
        rows.append((f"two fine-tunings at {rate:g}", *likeness(one, other), is_flagged))
    moved = one._replace(boxes=one.boxes + 0.1)
    rows.append(("a copy, moved by 0.1 px", *likeness(one, moved), "boxes" in copied_parts(one, moved)))
    print_table(("Pair", "Same captions", "Same boxes", "Flagged"), rows)


if __name__ == "__main__":
    main()
