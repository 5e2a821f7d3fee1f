"""The audit engine: the stock programs, with none of the fast engine's short cuts."""

import json
import tempfile
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mumu_scoring.captions import ptb, spice
from mumu_scoring.captions.java import java_failure, run_java
from mumu_scoring.captions.watch import Watch

CIDER_ENGINE = "pycocoevalcap 1.2"
SPICE_ENGINE = f"{spice.ENGINE}, stock pipeline"

_IMAGES_AT_ONCE = 2000


def stock_tokens(
    candidates: Sequence[str], references: Sequence[Sequence[str]], watch: Watch
) -> tuple[list[str], list[list[str]]]:
    tokens = iter(ptb.tokenize_without_driver([*candidates, *chain.from_iterable(references)], watch))
    return list(islice(tokens, len(candidates))), [list(islice(tokens, len(group))) for group in references]


def stock_cider(
    candidates: Sequence[str], rows: Sequence[int], references: Sequence[Sequence[str]]
) -> np.ndarray:
    from pycocoevalcap.cider.cider import Cider

    if not any(map(str.split, chain.from_iterable(references))):
        return np.zeros(len(rows))  # pycocoevalcap fails where no reference has a word.
    # Images without a candidate get an empty one, so that they still count in the document frequencies.
    given = dict(zip(rows, candidates, strict=True))
    hypotheses = {row: [given.get(row, "")] for row in range(len(references))}
    _, scores = Cider().compute_score(dict(enumerate(map(list, references))), hypotheses)
    return scores[list(rows)]


def stock_spice(candidates: Sequence[str], references: Sequence[Sequence[str]], watch: Watch) -> np.ndarray:
    """SPICE's own scorer. Only its last step is replaced, which needs a JavaScript engine to indent JSON."""
    stage = "SPICE (stock pipeline)"
    items = [
        {"image_id": number, "test": candidate, "refs": [spice.first_tokens(text) for text in group]}
        for number, (candidate, group) in enumerate(zip(candidates, references, strict=True))
    ]
    scores: list[float] = []
    for start in range(0, len(items), _IMAGES_AT_ONCE):
        watch.report(stage, start, len(items))
        with tempfile.TemporaryDirectory(prefix="mumu-") as name:
            source, result = Path(name, "in.json"), Path(name, "out.json")
            source.write_text(json.dumps(items[start : start + _IMAGES_AT_ONCE]))
            command = [*spice.driver_command(watch, stock=True), str(result), str(source), "-silent"]
            status, _ = run_java(command, watch, stage, patient=True)
            if status or not result.exists():
                raise java_failure(stage, status)
            scores += [item["scores"]["All"]["f"] for item in json.loads(result.read_bytes())]
    watch.report(stage, len(items), len(items))
    return np.array(scores, dtype=np.float64)
