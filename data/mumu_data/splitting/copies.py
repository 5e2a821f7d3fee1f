"""Which photos get a degraded copy, and what is then known of the quality of both."""

import logging
from collections.abc import Sequence

from mumu_data.splitting.draws import Draws
from mumu_data.splitting.duplicates import Photo
from mumu_data.splitting.pool import GOOD_QUALITY, RATED_GOOD, RATED_OTHERWISE, Pool
from mumu_data.tags import Verdicts
from mumu_scoring.common.degradations import DEGRADATION_TAGS
from mumu_scoring.rules import Rules

# A person might fairly give a copy these tags too, so they count as not checked.
_LOOKS_LIKE = {
    "blur": ("motion_blur",),
    "compression_artifacts": ("blur", "noise"),
    "high_contrast": ("overexposure", "underexposure"),
    "low_light": ("underexposure", "noise", "low_contrast"),
    "motion_blur": ("blur",),
    "overexposure": ("high_contrast", "low_contrast"),
    "underexposure": ("low_light", "low_contrast"),
}
_log = logging.getLogger(__name__)


def plan_copies(
    pool: Pool, photos: Sequence[Photo], share: float, split: str, draws: Draws, rules: Rules
) -> list[tuple[Photo, str]]:
    """Choose the photos to degrade, those rated good first, and cycle through the kinds of degradation."""
    faults = [tag for tag in DEGRADATION_TAGS if tag in rules.tags["quality"]]
    if not (share and faults and photos):
        return []

    def rank(photo: Photo) -> tuple[bool, bytes]:
        rated_good = any(pool.quality[image] == RATED_GOOD for image in photo)
        return not rated_good, draws.draw(split, "original", pool.content(photo[0]))

    sound = [photo for photo in photos if all(pool.quality[image] != RATED_OTHERWISE for image in photo)]
    if not sound:
        _log.warning("%s gets no degraded copies, since none of its photos is free of faults.", split)
        return []
    sound.sort(key=rank)
    count = max(len(faults), min(len(sound), round(share * len(photos))))
    return [(sound[number % len(sound)], faults[number % len(faults)]) for number in range(count)]


def quality_verdicts(tag: str, rules: Rules) -> Verdicts:
    """The quality labels of an image that has only `tag`. Tags that an organizer added stay unchecked."""
    return {
        ("quality", label): label == tag
        for label in rules.tags["quality"]
        if label in (*DEGRADATION_TAGS, GOOD_QUALITY) and label not in _LOOKS_LIKE.get(tag, ())
    }
