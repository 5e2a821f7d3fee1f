"""When to try a request again, and how long to wait before."""

import email.utils
import logging
import math
import random
import time
from collections.abc import Callable, Mapping

from mumu_scoring.common.errors import MumuError
from mumu_tracks.messages import Reply, RequestFailed

logger = logging.getLogger(__name__)

_FIRST_WAIT_S = 0.5
_LONGEST_BACKOFF_S = 30.0
_LONGEST_RETRY_AFTER_S = 900.0
_WAIT_WORTH_A_NOTICE_S = 4.0
_SECONDS_BETWEEN_NOTICES = 20.0


class TryAgain(Exception):
    """Holds the failure to report if no try is left, and the wait that the server asks for."""

    def __init__(self, failure: RequestFailed, after_s: float = 0.0) -> None:
        super().__init__(str(failure))
        self.failure, self.after_s = failure, after_s


class Retrier:
    def __init__(self, retries: int) -> None:
        self.retries = retries
        self._last_notice = -math.inf

    def call(self, request: Callable[[int], Reply]) -> Reply:
        """`request` is given the number of the try, from 1."""
        tries = 0
        while True:
            tries += 1
            try:
                return request(tries)
            except TryAgain as trouble:
                if tries > self.retries:
                    raise type(trouble.failure)(f"{trouble} (tries: {tries})") from None
                self._wait(trouble, tries)

    def _wait(self, trouble: TryAgain, tries: int) -> None:
        if trouble.after_s > _LONGEST_RETRY_AFTER_S:
            raise MumuError(
                f"The server asks for a wait of {trouble.after_s / 60:,.0f} minutes ({trouble}). "
                "Run the same command then, and it goes on where it stopped."
            ) from None
        backoff = min(_FIRST_WAIT_S * 2 ** min(tries - 1, 16), _LONGEST_BACKOFF_S)
        # The jitter keeps the workers from coming back all at once.
        seconds = max(trouble.after_s, backoff * random.uniform(0.5, 1.0))
        if seconds >= _WAIT_WORTH_A_NOTICE_S and time.time() - self._last_notice > _SECONDS_BETWEEN_NOTICES:
            self._last_notice = time.time()
            logger.info("Trying again in %.0f s after: %s", seconds, trouble)
        time.sleep(seconds)


def retry_after_s(headers: Mapping[str, str]) -> float:
    """How long the server asks us to wait: in milliseconds, in seconds or until a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0.0)
        except ValueError:
            continue
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return max(email.utils.mktime_tz(date) - time.time(), 0.0) if date else 0.0
