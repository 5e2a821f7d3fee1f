"""Checking that every test image appears exactly once."""

import re
from collections.abc import Collection, Iterable

from mumu_scoring.common.images import IMAGE_SUFFIXES
from mumu_scoring.submission.findings import FIX, Findings, place, quoted


def _loosely(image_id: str) -> str:
    """An id without its folder, suffix, leading zeros and case, for guessing what was meant."""
    name = re.split(r"[/\\]", image_id.strip().lower())[-1]
    stem, dot, suffix = name.rpartition(".")
    return (stem if dot + suffix in IMAGE_SUFFIXES else name).lstrip("0")


class IdGuesser:
    """Finds the one expected id that a miswritten id stands for."""

    def __init__(self, expected: Iterable[str]) -> None:
        self._by_loose_form: dict[str, str | None] = {}
        for image_id in expected:
            key = _loosely(image_id)
            self._by_loose_form[key] = None if key in self._by_loose_form else image_id

    def guess(self, image_id: str) -> str | None:
        return self._by_loose_form.get(_loosely(image_id))


def check_image_ids(given: dict[int, str], expected: Collection[str] | None, findings: Findings) -> None:
    """`given` maps positions in the file to ids."""
    first_positions: dict[str, int] = {}
    for position, image_id in given.items():
        first = first_positions.setdefault(image_id, position)
        if first != position:
            example = f"{place(position, image_id)}: this image_id is already in predictions[{first}]."
            findings.fault("repeated_id", example, f"Give each image once. {FIX} drops exact copies.")
        elif not image_id:
            findings.fault(
                "empty_id", f"predictions[{position}]: image_id is empty.", "Use the file name's stem."
            )
    if expected is not None:
        _compare_with_expected(first_positions, set(expected), findings)
        return
    for image_id, position in first_positions.items():
        if image_id.lower().endswith(tuple(IMAGE_SUFFIXES)):
            example = f"{place(position, image_id)}: the id ends in a file suffix."
            findings.warn("id_suffix", example, "An id is the file name without it. --images checks the ids.")


def _compare_with_expected(given: dict[str, int], expected: set[str], findings: Findings) -> None:
    missing = expected - given.keys()
    guesser = IdGuesser(missing)
    guesses = {image_id: guesser.guess(image_id) for image_id in given if image_id not in expected}
    if given and missing == expected and not any(guesses.values()):
        example = (
            f"None of the {len(given):,} ids, such as {quoted(next(iter(given)))}, is among the "
            f"{len(expected):,} expected, such as {quoted(min(expected, default=''))}."
        )
        findings.fault(
            "wrong_split", example, "These may be another split's ids. Predict on this phase's images."
        )
        return
    for image_id, meant in guesses.items():
        where = place(given[image_id], image_id)
        if meant is None:
            findings.fault("unknown_id", f"{where}: no test image has this id.", "Remove these predictions.")
        else:
            advice = (
                f"An id is the file name without folder and suffix, with its leading zeros. {FIX} fixes them."
            )
            findings.fault("miswritten_id", f"{where}: the id should be {quoted(meant)}.", advice)
    for image_id in sorted(missing.difference(guesses.values())):
        findings.fault(
            "missing_id", f"Image {quoted(image_id)} has no prediction.", "Every test image needs one."
        )
