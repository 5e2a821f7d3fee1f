"""Checking an exported package: against the run that it came from, and with ONNX Runtime's mobile check."""

import json
import logging
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from onnxruntime.tools.mobile_helpers import usability_checker

from mumu_baseline.evaluation.labelled import as_prediction
from mumu_scoring.common.errors import MumuError
from mumu_scoring.reproduction.similarity import compare_predictions

_VERDICT = re.compile(r"Model should perform well with (.+) as is: (\w+)")


class Agreement(msgspec.Struct, frozen=True):
    """On how many images the export answers as the run does, by the rule of `mumu reproduce`."""

    images: int
    whole: int
    tags: int
    boxes: int
    captions: int
    similarity: float
    """The mean overlap of tags, boxes and captions' words, from 0 to 1."""


def compare_with_run(
    package: Path, images: Sequence[Path], expected: Sequence[dict[str, Any]], box_iou: float
) -> Agreement:
    """Run inference.py as its users will, in a process of its own."""
    command = [sys.executable, "-B", str(package / "inference.py"), *map(str, images)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"It ended with status {done.returncode}."
        raise MumuError(f"The exported model does not run, so it was not written. {cause}")
    pairs = zip(expected, map(json.loads, done.stdout.splitlines()), strict=True)
    found = [compare_predictions(as_prediction("", a), as_prediction("", b), box_iou) for a, b in pairs]
    counts = (sum(getattr(each, part) for each in found) for part in ("agrees", "tags", "boxes", "captions"))
    whole, tags, boxes, captions = counts
    return Agreement(
        len(found), whole, tags, boxes, captions, sum(each.similarity for each in found) / len(found)
    )


def check_mobile_usability(graphs: Sequence[Path], log: Path) -> dict[str, dict[str, str]]:
    """For each graph, whether it should run well on NNAPI and on CoreML. The reasons go into `log`."""
    verdicts = {}
    with log.open("w+", encoding="utf-8") as file:
        logger = logging.Logger("mobile usability", logging.INFO)
        logger.addHandler(logging.StreamHandler(file))
        logger.addFilter(lambda record: not record.getMessage().endswith("for usability with ORT Mobile."))
        for graph in graphs:
            start = file.tell()
            logger.info("# %s", graph.name)
            usability_checker.analyze_model(graph, logger=logger)
            file.seek(start)
            verdicts[graph.name] = dict(_VERDICT.findall(file.read()))
    return verdicts
