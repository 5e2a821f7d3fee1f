"""Putting the ranking together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from mumu.ranking.awards import list_awards, list_prizes
from mumu.ranking.entries import ORDER, Admission, Entry, best_in_order
from mumu.ranking.registration import read_registration
from mumu.ranking.results import Lead, Ranking, Standing
from mumu.ranking.score_cache import ScoreCache
from mumu.ranking.uploads import find_uploads
from mumu.ranking.verification import measured_figures, read_verdicts
from mumu_scoring import ModelInfo, MumuError, Reference, Rules, SubmissionError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.metrics.bootstrap import draw_images, gap_interval, interval, scores_on_draws, share_ahead
from mumu_scoring.scoring import DECIMALS

_FIXED = {"efficiency", *ModelInfo.__struct_fields__}
_PUBLISHED_TIE_BREAKS = 4


@dataclass(frozen=True)
class RankingOptions:
    cache: Path
    teams: Path | None = None
    verdicts: Path | None = None
    resamples: int = 1000
    seed: int = 0
    efficiency_floor: float = 0.75
    include_unfinished: bool = False


def rank_submissions(
    paths: Sequence[Path], reference: Reference, options: RankingOptions, progress: Progress = no_progress
) -> Ranking:
    if reference.gaps:
        raise MumuError(
            f"Ranking needs a final score, which the reference cannot give: {'; '.join(reference.gaps)}."
        )
    rules = reference.rules
    admission = _admit(paths, reference, options, progress)
    best = best_in_order(admission.entries, rules)
    models = [(admission.cache.evidence(entry.digest), entry.model_info) for entry in best]
    weights = draw_images(reference, models[0][0].scored, resamples=options.resamples, seed=options.seed)
    samples = [scores_on_draws(stats, reference, model, weights) for stats, model in models]
    other_orders = {
        name: [entry.team for entry in best_in_order(admission.entries, rules, coefficients)]
        for name, coefficients in rules.efficiency.presets.items()
        if coefficients != rules.efficiency.coefficients
    }
    standings = [
        _standing(rank, entry, own_samples, rules, other_orders, admission)
        for rank, (entry, own_samples) in enumerate(zip(best, samples, strict=True), start=1)
    ]
    for (higher, lower), (ahead, behind) in zip(pairwise(standings), pairwise(samples), strict=True):
        _compare_neighbours(higher, lower, ahead["final"] - behind["final"])
    return Ranking(
        ranking=standings,
        prizes=list_prizes(standings, rules.prizes),
        awards=list_awards(standings, best, admission.registration, rules.prizes, options.efficiency_floor),
        left_out=admission.left_out,
        notes=_notes(best, admission, reference),
        preset=rules.efficiency.preset,
        resamples=options.resamples,
        seed=options.seed,
        signature=best[0].scored.signature,
    )


def _admit(
    paths: Sequence[Path], reference: Reference, options: RankingOptions, progress: Progress
) -> Admission:
    registration = read_registration(options.teams) if options.teams else None
    verdicts = read_verdicts(options.verdicts) if options.verdicts else {}
    admission = Admission(
        ScoreCache(options.cache, reference), registration, verdicts, options.include_unfinished
    )
    uploads = find_uploads(paths)
    for done, upload in enumerate(uploads, start=1):
        admission.consider(upload)
        progress("Scoring submissions", done, len(uploads))
    if not admission.entries:
        reasons = "".join(f"\n{left.submission}: {left.reason}" for left in admission.left_out)
        raise SubmissionError(f"No submission can be ranked.{reasons}")
    return admission


def _rounded(low: float, high: float) -> tuple[float, float]:
    return round(low, DECIMALS), round(high, DECIMALS)


def _standing(
    rank: int,
    entry: Entry,
    samples: dict[str, np.ndarray],
    rules: Rules,
    other_orders: dict[str, list[str]],
    admission: Admission,
) -> Standing:
    scores, flags = entry.scores(rules), list(entry.flags)
    if entry.team in admission.failed_teams:
        flags.append("Another upload of this team failed its rerun.")
    if twins := {other.team for other in admission.entries if other.digest == entry.digest} - {entry.team}:
        flags.append(f'The same file was uploaded by "{min(twins)}".')
    intervals = {
        name: _rounded(*interval(scores[name], samples[name])) for name in scores if name not in _FIXED
    }
    return Standing(
        rank=rank,
        team=entry.team,
        submission=entry.upload.name,
        sha256=entry.digest,
        scores=scores,
        intervals=intervals,
        declared=msgspec.structs.asdict(entry.scored.declared),
        measured=list(measured_figures(entry.verdict)),
        verdict=entry.verdict.verdict if entry.verdict else None,
        flags=flags,
        rank_by_preset={name: order.index(entry.team) + 1 for name, order in other_orders.items()},
    )


def _compare_neighbours(higher: Standing, lower: Standing, differences: np.ndarray) -> None:
    points = round(higher.scores["final"] - lower.scores["final"], DECIMALS)
    low, high = _rounded(*gap_interval(points, differences))
    ahead = round(share_ahead(points, differences), DECIMALS)
    higher.lead = Lead(lower.team, points, (low, high), ahead, within_noise=low <= 0)
    if all(higher.scores.get(name) == lower.scores.get(name) for name, _ in ORDER[:_PUBLISHED_TIE_BREAKS]):
        for own, other in ((higher, lower), (lower, higher)):
            own.flags.append(f'It ties with "{other.team}" on the final score and all three tie-breaks.')


def _notes(best: Sequence[Entry], admission: Admission, reference: Reference) -> list[str]:
    notes = (
        ["The images are generated, so these scores say nothing about photos."] if reference.generated else []
    )
    if admission.registration is None:
        notes.append(
            "No registration list was given, so no fact sheet was checked and each account is a team."
        )
    if unused := admission.verdicts.keys() - admission.used_verdicts:
        notes.append(
            f"{len(unused)} of the verdicts belong to none of these files. Rerun the very ZIP that is ranked."
        )
    devices = {entry.verdict.measured.device for entry in best if entry.verdict} - {None}
    if len(devices) > 1:
        notes.append(
            f"Memory figures differ by device, and these come from {', '.join(sorted(map(str, devices)))}."
        )
    if len({msgspec.json.encode(entry.scored.signature) for entry in best}) > 1:
        notes.append("The cache holds scores from different engine versions. Empty it and rank again.")
    return notes
