"""Which questions a run asks. Both options mean what they mean in evalscope."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import did_you_mean
from mumu_tracks.benchmarks.track import Question


def select(questions: Collection[Question], subsets: Sequence[str], limit: float | None) -> list[Question]:
    """The first `limit` questions of each subject in `subsets`. A limit below 1 is a share."""
    if limit is not None and not (0 < limit < 1 or (limit >= 1 and float(limit).is_integer())):
        raise MumuError("--limit must be a whole number of questions for each subject, or a share below 1.")
    sizes = Counter(question.groups["subject"] for question in questions)
    room = {subject: sizes[subject] for subject in _subjects_named(subsets, sizes)}
    if limit is not None:
        room = {
            name: int(limit) if limit >= 1 else math.ceil(round(size * limit, 6))
            for name, size in room.items()
        }
    chosen = []
    for question in questions:
        if room.get(subject := question.groups["subject"], 0) > 0:
            room[subject] -= 1
            chosen.append(question)
    return chosen


def _subjects_named(subsets: Sequence[str], subjects: Collection[str]) -> list[str]:
    by_plain_name = {_plain(subject): subject for subject in subjects}
    for name in subsets:
        if _plain(name) not in by_plain_name:
            raise MumuError(
                f'The data has no subject "{name}".{did_you_mean(name, subjects)} '
                f"Choose from: {', '.join(sorted(subjects))}."
            )
    return [by_plain_name[_plain(name)] for name in subsets] or list(subjects)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
