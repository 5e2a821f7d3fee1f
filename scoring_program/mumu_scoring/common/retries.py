"""Trying a request again, after a growing wait or the one that the server asks for."""

import email.utils
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import tenacity

T = TypeVar("T")

# Half of each wait is random, which keeps parallel workers from coming back all at once.
_BACKOFF = tenacity.wait_exponential(0.25, max=15) + tenacity.wait_random_exponential(0.25, max=15)


class TransientError(Exception):
    """A failure that another try may not have. `after_s` is the wait that the server asks for."""

    def __init__(self, reason: object, after_s: float = 0.0) -> None:
        super().__init__(str(reason))
        self.reason, self.after_s = reason, after_s


def with_retries(
    attempt: Callable[[], T], retries: int, before_wait: Callable[[TransientError, float], object]
) -> T:
    """Call `attempt` until it raises no TransientError, and raise the last one if no try is left.

    `before_wait` gets the failure and the seconds to wait. It may log them, or raise to give up.
    """

    def failure(state: tenacity.RetryCallState) -> TransientError:
        error = state.outcome.exception() if state.outcome else None
        assert isinstance(error, TransientError)
        return error

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=lambda state: max(failure(state).after_s, _BACKOFF(state)),
        before_sleep=lambda state: before_wait(failure(state), state.upcoming_sleep),  # type: ignore[arg-type]
        reraise=True,
    )(attempt)


def retry_after_s(headers: Mapping[str, str]) -> float:
    """How long the server asks us to wait: in milliseconds, in seconds or until a date. 0 if it does not."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0.0)
    with suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
            return max(email.utils.mktime_tz(date) - time.time(), 0.0)
    return 0.0
