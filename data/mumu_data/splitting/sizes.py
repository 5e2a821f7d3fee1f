"""How many photos each scored split draws."""

import logging
from dataclasses import dataclass

from mumu_data.challenge import PRIVATE_TEST, PUBLIC_TEST, VALIDATION
from mumu_data.splitting.recipe import Recipe
from mumu_scoring.common.errors import MumuError

# Validation comes first, so that it does not depend on the key.
DEFAULT_SIZES = {VALIDATION: 20_000, PUBLIC_TEST: 20_000, PRIVATE_TEST: 30_000}
DEFAULT_AUDIT_SIZE = 3_000
MAX_HELD_OUT_SHARE = 0.4
"""Of the photos that a source has for a task, unless the given sizes need more."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SizePlan:
    to_draw: dict[str, int]
    """Beside the reserved photos. The private test's number includes the audit set."""
    exact: set[str]
    """The splits whose size was given."""
    held_out_share: float
    audit: int | None
    """None is a part of whatever the private test gets."""

    def audit_size(self, private_draw: int) -> int:
        if self.audit is None:
            return min(DEFAULT_AUDIT_SIZE, (private_draw + 1) // 3)
        if self.audit >= max(1, private_draw):
            raise MumuError("The audit set would leave no photo for the private test. Lower --audit.")
        return self.audit


def plan_sizes(recipe: Recipe, available: int, reserved: dict[str, int]) -> SizePlan:
    """Given sizes must be met. Default ones shrink, so that most photos remain for training."""
    given: dict[str, int] = {}
    defaults: dict[str, int] = {}
    for name, default in DEFAULT_SIZES.items():
        size = getattr(recipe.sizes, name)
        if name == VALIDATION and reserved[name] and size is None and recipe.scale is None:
            size = reserved[name]  # A given validation set is topped up only on request.
        chosen = defaults if size is None and recipe.scale is None else given
        size = round(default * (recipe.scale or 1)) if size is None else size
        chosen[name] = max(0, size - reserved[name])

    # The audit set is drawn with the private test. Reserved photos beyond that test's size count for it.
    audit, audit_draw = recipe.sizes.audit, 0
    if audit is not None:
        spare = reserved[PRIVATE_TEST] - (recipe.sizes.private_test or reserved[PRIVATE_TEST])
        audit_draw = max(0, audit - max(0, spare))
    elif defaults.get(PRIVATE_TEST):
        defaults[PRIVATE_TEST] += DEFAULT_AUDIT_SIZE
    elif given.get(PRIVATE_TEST):
        private, left = given[PRIVATE_TEST] + reserved[PRIVATE_TEST], available - sum(given.values())
        audit = audit_draw = max(1, min(DEFAULT_AUDIT_SIZE, private // 2, left // 2))

    if (needed := sum(given.values()) + audit_draw) > available:
        raise MumuError(
            f"The sizes ask for {needed:,} photos, of which {audit_draw:,} are for the audit set, but only "
            f"{available:,} can be held out. Lower --validation, --public-test, --private-test, --audit or "
            "--scale, or add sources."
        )
    room = max(0, available * MAX_HELD_OUT_SHARE - needed)
    if sum(defaults.values()) > room:
        factor = room / sum(defaults.values())
        defaults = {name: int(size * factor) for name, size in defaults.items()}
        _log.info(
            "The default sizes are scaled down, so that most of each task's photos remain for training."
        )
    to_draw = {name: (given | defaults)[name] + audit_draw * (name == PRIVATE_TEST) for name in DEFAULT_SIZES}
    return SizePlan(to_draw, set(given), max(MAX_HELD_OUT_SHARE, needed / max(1, available)), audit)
