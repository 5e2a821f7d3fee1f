"""Judging how the run went: loading, crashes, hangs, output and stray processes."""

import re
from collections import defaultdict
from collections.abc import Iterator

from mumu_scoring.common.errors import listed
from mumu_scoring.reproduction.reading import Rerun
from mumu_scoring.reproduction.record import Attempt, Failure
from mumu_scoring.reproduction.verdict import Reason, fail_if, review
from mumu_scoring.submission.findings import quoted
from mumu_scoring.submission.package import MB

_CODES = {
    "timeout": ("timed_out", "gave no answer in time"),
    "memory": ("memory_cap", "passed the memory cap"),
    "invalid": ("invalid_output", "returned no legal prediction"),
    "oversized": ("invalid_output", "returned no legal prediction"),
    "unreadable": ("image_unreadable", "was given a file that Pillow cannot read either, and failed"),
}
_CRASH = ("crashed", "crashed")
_MACHINE_FAULT = re.compile(
    r"MemoryError|out of memory|allocate memory|CUDA|cuDNN|CUBLAS|ImportError|ModuleNotFoundError"
    r"|No space left|Read-only file system|PermissionError|Too many open files|temporarily unavailable"
)
# A timeout this many times the usual latency is a hang, and not a slow machine.
_HANG_FACTOR = 20
# Room for warnings at the start and for a progress bar on each image.
_USUAL_OUTPUT, _USUAL_OUTPUT_PER_IMAGE = 8 * MB, 20_000


def run_reasons(rerun: Rerun) -> Iterator[Reason]:
    record = rerun.record
    if record.halt is not None and record.halt.kind != "deadline":
        yield review("load_failed", f"The predictor could not be loaded: {_words(record.halt)}")
    yield from _failures(rerun)
    unrun = len(rerun.image_ids) - len(rerun.answers) - len(rerun.failures)
    if record.halt is not None and record.halt.kind == "deadline":
        yield review(
            "incomplete", f"The deadline passed with {unrun:,} of {len(rerun.image_ids):,} images to go."
        )
    elif unrun and record.halt is None:
        yield review("incomplete", f"{unrun:,} of {len(rerun.image_ids):,} images were not run.")
    if record.probe_error is not None:
        yield review("checks_incomplete", f"The checks after the run stopped: {_words(record.probe_error)}")
    if record.output_bytes > _USUAL_OUTPUT + _USUAL_OUTPUT_PER_IMAGE * len(rerun.image_ids):
        message = (
            f"The package printed {record.output_bytes / MB:,.0f} MB. The log keeps the start and the end."
        )
        yield review("output_flood", message)
    if record.left_behind:
        commands = ", ".join(quoted(command, 200) for command in record.left_behind[:5])
        yield review(
            "process_left_behind", f"The package left processes running, which were ended: {commands}."
        )
    if record.evasive_code:
        message = (
            f"The code names ways to notice or escape the measuring: {'; '.join(record.evasive_code[:5])}."
        )
        yield review("evasive_code", message)


def run_notes(rerun: Rerun) -> Iterator[str]:
    if missing := rerun.record.not_installed:
        yield f"Left out of the environment, for lack of a wheel: {listed(missing)}."
    if rerun.record.format_version == 1:
        yield "An earlier release made this run, and looked for no data beside the model. --restart does."
    if rerun.fixed:
        yield f"{rerun.fixed:,} answers were fixed as by `mumu validate --fix` before they were compared."
    if rerun.recovered:
        yield f"{rerun.recovered:,} images failed at first, and were answered by a fresh process."


def _words(failure: Failure) -> str:
    return "\n".join(filter(None, (failure.message, failure.where.rstrip())))


def _failures(rerun: Rerun) -> Iterator[Reason]:
    groups: dict[tuple[str, str], list[tuple[Attempt, Failure]]] = defaultdict(list)
    for attempt in rerun.failures.values():
        assert attempt.error is not None
        groups[_CODES.get(attempt.error.kind, _CRASH)].append((attempt, attempt.error))
    for (code, what), cases in groups.items():
        certain = [case for case in cases if _is_the_packages_fault(*case, rerun)]
        attempt, failure = (certain or cases)[0]
        tried = len(rerun.answers) + len(rerun.failures)
        start = f"predict() {what} on {len(cases):,} of {tried:,} images."
        yield fail_if(bool(certain), code, f"{start} On {quoted(attempt.image_id)}: {_words(failure)}")


def _is_the_packages_fault(attempt: Attempt, failure: Failure, rerun: Rerun) -> bool:
    if failure.kind in ("invalid", "oversized"):
        return True
    # What fails on every image may be the environment, and what fails once may be chance.
    if not len(rerun.answers) or attempt.attempts < 2:
        return False
    if failure.kind == "timeout":
        slow_call = rerun.record.measurements.latency_p95_s
        return slow_call is not None and rerun.record.image_timeout_s > _HANG_FACTOR * slow_call
    return failure.kind in ("exception", "died") and not _MACHINE_FAULT.search(failure.message)
