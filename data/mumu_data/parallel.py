"""Image work on all cores. Threads suffice, because Pillow and hashlib release the interpreter lock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from mumu_scoring.common.cores import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_BATCH = 32


def map_in_order(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    is_slow: Callable[[Item], object] = lambda item: True,
) -> Iterator[tuple[Item, Result]]:
    """Yield each item with its result. Unlike Executor.map, this reads only a little ahead.

    Quick items are done at once: for a single system call, changing threads costs more than the work.
    """

    def run(batch: list[Item]) -> list[tuple[Item, Result]]:
        return [(item, function(item)) for item in batch]

    cores = usable_cores()
    remaining = iter(items)
    pending: deque[Future[list[tuple[Item, Result]]]] = deque()
    pool = ThreadPoolExecutor(cores)
    try:
        while batch := list(islice(remaining, _BATCH)):
            if any(map(is_slow, batch)):
                pending.append(pool.submit(run, batch))
            else:
                pending.append(Future())
                pending[-1].set_result(run(batch))
            if len(pending) > 2 * cores:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
