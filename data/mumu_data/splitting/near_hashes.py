"""Groups 64-bit hashes that differ in few bits, without comparing all pairs.

The bits are cut into RADIUS + 3 blocks. Two hashes within RADIUS bits agree in at least three whole blocks,
so sorting by each choice of three blocks puts every such pair into one short run. No pair is missed.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

RADIUS = 6
_AGREEING = 3
# Interleaved, since neighbouring bits of a DCT hash are the most alike.
_BLOCKS = [np.arange(first, 64, RADIUS + _AGREEING) for first in range(RADIUS + _AGREEING)]


def near_groups(hashes: np.ndarray) -> np.ndarray:
    """Give each hash a number that it shares with all hashes that a chain of near ones leads to."""
    distinct, position = np.unique(hashes, return_inverse=True)
    groups = np.arange(len(distinct))
    for first, second in _near_pairs(distinct):
        join(groups, first, second)
    return groups[position]


def join(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """Unite the groups of each pair, in place. An item's entry is the lowest item of its group."""
    while len(first := first[(apart := groups[first] != groups[second])]):
        second = second[apart]
        ours, theirs = groups[first], groups[second]
        np.minimum.at(groups, np.maximum(ours, theirs), np.minimum(ours, theirs))
        while not np.array_equal(shorter := groups[groups], groups):
            groups[:] = shorter


def _near_pairs(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    blocks = [
        sum(((hashes >> np.uint64(bit)) & np.uint64(1)) << np.uint64(place) for place, bit in enumerate(bits))
        for bits in _BLOCKS
    ]
    numbers = np.arange(len(hashes), dtype=np.uint64)
    for chosen in combinations(blocks, _AGREEING):
        # The key sits above the item's number, so that one plain sort orders both.
        packed = np.sort(sum((block << np.uint64(32 + 8 * at) for at, block in enumerate(chosen)), numbers))
        keys, order = packed >> np.uint64(32), (packed & np.uint64(0xFFFFFFFF)).astype(np.intp)
        ordered = hashes[order]
        starts, gap = np.flatnonzero(keys[1:] == keys[:-1]), 1
        while len(starts):
            near = starts[np.bitwise_count(ordered[starts] ^ ordered[starts + gap]) <= RADIUS]
            yield order[near], order[near + gap]
            gap += 1
            starts = starts[starts + gap < len(keys)]
            starts = starts[keys[starts] == keys[starts + gap]]
