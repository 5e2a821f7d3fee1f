"""Libraries report progress through a callback, and notices through `logging`. They never print."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the units done and the units in all (0 if unknown)."""


def no_progress(stage: str, done: int, total: int) -> None:
    """The default callback."""
