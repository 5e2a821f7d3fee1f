"""Scoring candidate captions against a prepared folder."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from mumu_scoring.captions import audit, cider, clipscore, ptb, spice, store
from mumu_scoring.captions.clip_models import load_model
from mumu_scoring.captions.java import find_java
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import CaptionRules


@dataclass
class CaptionScores:
    """`per_image` has an array for each metric, in ascending row order and not times 100."""

    per_image: dict[str, np.ndarray] = field(default_factory=dict)
    engines: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Job:
    captions: Sequence[str]
    rows: Sequence[int]
    folder: Path
    with_spice: bool
    watch: Watch


def score_captions(
    candidates: Mapping[int, str],
    folder: Path,
    rules: CaptionRules,
    *,
    skip: Collection[str] = (),
    engine: Literal["fast", "reference"] = "fast",
    deadline: float | None = None,
    progress: Progress = no_progress,
) -> CaptionScores:
    """Score captions, keyed by their image's row in `folder`. `deadline` is a time.monotonic() value."""
    index = store.read_index(folder)
    for metric, prepared in (("spice", index.spice), ("clipscore", index.clip_fingerprint)):
        if metric not in skip and not prepared:
            raise OrganizerError(
                f"The reference was prepared without {metric}. Prepare it again, or pass --skip {metric}."
            )
    rows = sorted(candidates)
    if rows and not 0 <= rows[0] <= rows[-1] < index.images:
        raise OrganizerError(
            f"{folder} holds {index.images} captioned images, and so lacks some of those given."
        )
    find_java()
    job = _Job(
        [candidates[row] for row in rows], rows, folder, "spice" not in skip, Watch(deadline, progress)
    )
    audited = engine == "reference"
    stages: dict[str, Callable[[], CaptionScores]] = {
        "text": lambda: (_audit_text if audited else _score_text)(job)
    }
    if "clipscore" not in skip:
        stages["clip"] = lambda: _score_clip(job, rules, index, audited)

    scores = CaptionScores()
    if index.images == 1:
        scores.warnings.append(
            "Only one image has captions, so no n-gram is rarer than another and CIDEr is 0."
        )
    for part in job.watch.run_together(stages).values():
        scores.per_image |= part.per_image
        scores.engines |= part.engines
        scores.warnings += part.warnings
    return scores


def _score_text(job: _Job) -> CaptionScores:
    tokens = ptb.tokenize(job.captions, job.watch)
    values = cider.cider_scores(tokens, job.rows, store.read_tokens(job.folder))
    scores = CaptionScores({"cider": values}, {"tokenizer": ptb.ENGINE, "cider": cider.ENGINE})
    if job.with_spice:
        texts, scores.warnings = spice.within_limit(tokens, job.captions)
        tuples = store.read_tuples(job.folder)
        scores.per_image["spice"], warnings = spice.spice_scores(
            texts, [tuples[row] for row in job.rows], job.watch
        )
        scores.warnings += warnings
        scores.engines["spice"] = spice.ENGINE
    return scores


def _audit_text(job: _Job) -> CaptionScores:
    """Start again from the raw references, and use the stock programs."""
    tokens, references = audit.stock_tokens(
        job.captions, store.read_reference_captions(job.folder), job.watch
    )
    values = audit.stock_cider(tokens, job.rows, references)
    scores = CaptionScores({"cider": values}, {"tokenizer": ptb.ENGINE, "cider": audit.CIDER_ENGINE})
    if job.with_spice:
        texts, scores.warnings = spice.within_limit(tokens, job.captions)
        scores.per_image["spice"] = audit.stock_spice(texts, [references[row] for row in job.rows], job.watch)
        scores.engines["spice"] = audit.SPICE_ENGINE
    return scores


def _score_clip(job: _Job, rules: CaptionRules, index: store.Index, audited: bool) -> CaptionScores:
    images = store.read_embeddings(job.folder)[list(job.rows)]
    model = load_model(rules.clip)
    if model.fingerprint != index.clip_fingerprint:
        raise OrganizerError(
            f"The weights of {rules.clip.model} on this machine are not those that the reference "
            "was prepared with. Install the same weights, or prepare the reference in a new folder."
        )
    values = clipscore.clip_scores(job.captions, images, model, rules.clip, job.watch, plain=audited)
    return CaptionScores({"clipscore": values}, {"clipscore": model.engine})
