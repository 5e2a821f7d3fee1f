"""Finding uploads of different teams that have the same weights, or nearly the same predictions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from mumu.ranking.answer_sketch import AnswerSketch, shared_answers
from mumu.ranking.entries import Entry
from mumu.ranking.score_cache import ScoreCache, upload_digest
from mumu.ranking.weight_sketch import OwnWeights, WeightSketch
from mumu_scoring import MumuError, SubmissionError
from mumu_scoring.common.progress import Progress
from mumu_scoring.submission.package import PREDICTIONS_FILE

SAME_WEIGHTS = "same_weights"


class PublicModels:
    """What any team may build on: submissions, folders and weights files."""

    def __init__(self, paths: Sequence[Path], cache: ScoreCache) -> None:
        self.weights: list[WeightSketch] = []
        self.answers: list[AnswerSketch] = []
        for path in paths:
            if not path.exists():
                raise MumuError(f"There is no baseline at {path}.")
            digest = upload_digest(path)
            try:
                self.weights.append(cache.weights(path, digest))
            except SubmissionError as error:
                raise MumuError(f"The baseline {path} cannot be read: {error}") from error
            if not len(self.weights[-1].sizes):
                raise MumuError(
                    f"The baseline {path} holds no weights. Name its ZIP, folder or weights file."
                )
            if path.suffix.lower() == ".zip" or (path / PREDICTIONS_FILE).is_file():
                with suppress(SubmissionError):  # It may be a submission for other images.
                    cache.score(path, digest)
                    self.answers.append(cache.answers(digest))


def check_copies(
    entries: Sequence[Entry], cache: ScoreCache, public: PublicModels, progress: Progress
) -> None:
    """`entries` are scored, and the earliest comes first."""
    twins: dict[tuple[Entry, str], list[tuple[Entry, str]]] = defaultdict(list)
    for earlier, later, code, words in _matches(entries, cache, public, progress):
        twins[earlier, code].append((later, words))
        twins[later, code].append((earlier, words))
    for (entry, code), others in twins.items():
        first, words = others[0]
        ours, theirs = entry.upload.place, first.upload.place
        # The first to upload is cleared when all who came after it are disqualified.
        if ours < theirs and not entry.disqualification and all(twin.disqualification for twin, _ in others):
            continue
        is_known = entry.upload.uploaded and first.upload.uploaded and ours[0] != theirs[0]
        when = f", which came {'later' if ours < theirs else 'earlier'}" if is_known else ""
        more = f" {len(others) - 1} more uploads of other teams match it too." if others[1:] else ""
        more += " Disqualifying every later one clears this." * (ours < theirs)
        key = [twin.digest for twin, _ in (others if ours < theirs else others[:1])]
        entry.find(code, f"{words} of {first}{when}.{more}", key=key)


def _matches(
    entries: Sequence[Entry], cache: ScoreCache, public: PublicModels, progress: Progress
) -> Iterator[tuple[Entry, Entry, str, str]]:
    answers, weights, unchanged = {}, {}, {}
    for done, entry in enumerate(entries, start=1):
        path, answers[entry] = entry.upload.path, cache.answers(entry.digest)
        weights[entry] = OwnWeights(cache.weights(path, entry.digest), public.weights)
        # Two teams that leave a task to the baseline give the same answers, and neither has copied the other.
        unchanged[entry] = {
            part for sketch in public.answers for part in shared_answers(answers[entry], sketch)
        }
        progress("Reading weights", done, len(entries))
    for earlier, later in combinations(entries, 2):
        if earlier.team == later.team:
            continue
        if earlier.digest == later.digest:
            yield earlier, later, "same_file", "It is the same file as that"
            continue
        if weights[earlier].are_in(weights[later]) or weights[later].are_in(weights[earlier]):
            yield earlier, later, SAME_WEIGHTS, "Its weights have the values of those"
        shares, excused = (
            shared_answers(answers[earlier], answers[later]),
            unchanged[earlier] & unchanged[later],
        )
        if alike := [f"{share:.0%} of its {part}" for part, share in shares.items() if part not in excused]:
            yield (
                earlier,
                later,
                "same_predictions",
                f"On a sample of images, {' and '.join(alike)} are those",
            )
