"""Whether the ranking passes two fine-tunings of one model, and flags a disguised copy."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.measure import print_table
from mumu.ranking.answer_sketch import shared_answers
from mumu.ranking.score_cache import ScoreCache, upload_digest
from mumu.ranking.weight_sketch import OwnWeights, WeightSketch, sketch_weights, tensors_held
from mumu_scoring import load_reference
from mumu_scoring.submission.package import unpack

DISGUISES = {
    "a row less in each tensor": lambda values: values[:-1].clone(),
    "rows permuted": lambda values: values[torch.randperm(len(values))],
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "noise of 1e-6": lambda values: values + 1e-6 * torch.randn(values.shape),
    "noise of 1e-4": lambda values: values + 1e-4 * torch.randn(values.shape),
}


def compare_weights(first: WeightSketch, second: WeightSketch) -> tuple[str, bool]:
    ours, theirs = OwnWeights(first, ()), OwnWeights(second, ())
    share = np.average(tensors_held(first, second), weights=first.sizes)
    return f"{share:.1%}", ours.are_in(theirs) or theirs.are_in(ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="what `mumu prepare` wrote")
    parser.add_argument("submissions", type=Path, nargs="+", help="pairs of ZIPs with safetensors weights")
    arguments = parser.parse_args()
    reference, paths, rows = load_reference(arguments.reference), arguments.submissions, []
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        cache = ScoreCache(Path(scratch, "cache"), reference)
        weights, answers = [], []
        for path in paths:
            cache.score(path, digest := upload_digest(path))
            weights.append(cache.weights(path, digest))
            answers.append(cache.answers(digest))
        for first in range(0, len(paths) - 1, 2):
            shares = shared_answers(*answers[first : first + 2], min_share=0)
            name = f"{paths[first].name} and {paths[first + 1].name}"
            alike = (f"{share:.0%}" for share in shares.values())
            rows.append((name, *compare_weights(*weights[first : first + 2]), *alike))
        unpack(paths[0], package := Path(scratch, "package"), reference.rules)
        tensors = [values for file in package.rglob("*.safetensors") for values in load_file(file).values()]
        for name, disguise in DISGUISES.items():
            copy = [disguise(v) if v.is_floating_point() and v.ndim and len(v) > 9 else v for v in tensors]
            torch.save(copy, file := Path(scratch, "copy.pt"))
            rows.append((name, *compare_weights(weights[0], sketch_weights(file)), "", "", ""))
    print_table(("Pair", "Same weights", "Flagged for them", "Captions", "Boxes", "Wrong tags"), rows)


if __name__ == "__main__":
    main()
