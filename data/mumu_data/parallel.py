"""Image work on all cores. Threads suffice, because Pillow and hashlib release the interpreter lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_BATCH = 32


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[tuple[Item, Result]]:
    """Yield each item with its result. Unlike Executor.map, this reads only a little ahead."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    remaining = iter(items)
    pending: deque[Future[list[tuple[Item, Result]]]] = deque()
    pool = ThreadPoolExecutor(cores)
    try:
        while batch := list(islice(remaining, _BATCH)):
            pending.append(pool.submit(lambda batch: [(item, function(item)) for item in batch], batch))
            if len(pending) > 2 * cores:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
