"""How often our SPICE equals the original's published output on Flickr8k-Expert.

python -m benchmarks.spice_agreement FOLDER [--images N]

FOLDER holds flickr8k.json.gz (Hodosh et al. 2013) and flickr8k_SPICE_test_out.json.gz (Li et al. 2023).
"""

import argparse
import gzip
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mumu_scoring.captions import ptb, spice
from mumu_scoring.captions.watch import Watch


@dataclass(frozen=True)
class Rating:
    image: int
    caption: str
    rating: float
    published: float


def read_ratings(folder: Path, images: int | None) -> tuple[list[Rating], list[list[str]]]:
    """The ratings of the first images, and each of those images' references."""
    data = json.loads(gzip.decompress((folder / "flickr8k.json.gz").read_bytes()))
    outputs = iter(json.loads(gzip.decompress((folder / "flickr8k_SPICE_test_out.json.gz").read_bytes())))
    entries = list(data.values())[:images]
    ratings = [
        Rating(image, judgement["caption"], judgement["rating"], next(outputs)["scores"]["All"]["f"])
        for image, entry in enumerate(entries)
        for judgement in entry["human_judgement"]
    ]
    return ratings, [entry["ground_truth"] for entry in entries]


def our_scores(ratings: list[Rating], references: list[list[str]], *, tokenized: bool) -> np.ndarray:
    """SPICE for each rating, on PTB tokens as MUMU scores, or on the raw captions."""
    watch = Watch()
    texts = [rating.caption for rating in ratings] + [text for group in references for text in group]
    given = dict(zip(texts, ptb.tokenize(texts, watch) if tokenized else texts, strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        groups = [[given[text] for text in group] for group in references]
        tuples = spice.reference_tuples(groups, Path(scratch, "journal"), watch)
    candidates = [given[rating.caption] for rating in ratings]
    return spice.spice_scores(candidates, [tuples[rating.image] for rating in ratings], watch)[0]


def main() -> None:
    from scipy.stats import kendalltau

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, help="only the first so many")
    parser.add_argument("--tokenized", action="store_true", help="score PTB tokens, not the raw captions")
    options = parser.parse_args()
    spice.install(Watch())
    ratings, references = read_ratings(options.folder, options.images)
    ours = our_scores(ratings, references, tokenized=options.tokenized)
    published = np.array([rating.published for rating in ratings])
    equal = np.isclose(ours, published, rtol=0, atol=1e-12)
    print(f"{equal.sum():,} of {len(equal):,} ratings have the published score ({equal.mean():.2%})")
    print(f"Largest difference: {np.abs(ours - published).max():.4f}")
    for name, scores in (("ours", ours), ("published", published)):
        tau = kendalltau(scores, [rating.rating for rating in ratings], variant="c").statistic
        print(f"{name}: mean {scores.mean():.6f}, Kendall tau-c against the ratings {tau:.4f}")


if __name__ == "__main__":
    main()
