"""Whether Codabench's worker can score a split within a phase's time limit."""

from mumu.bundle.settings import PhaseSettings
from mumu_scoring.rules import Rules
from mumu_scoring.split import Split

# CPU seconds for the slowest legal upload. benchmarks/codabench.py compares their sum with a run.
_START_S, _IMAGE_S = 40, 0.006
_CAPTION_S = {"cider": 0.001, "clipscore": 0.05, "spice": 0.24}


def deadline_s(limit_s: int) -> int:
    """The worker can miss its own alarm, so each program stops itself a little earlier."""
    return max(1, limit_s * 9 // 10)


def estimated_cpu_s(split: Split, rules: Rules) -> float:
    caption_s = sum(cost for metric, cost in _CAPTION_S.items() if metric not in rules.unweighted_metrics)
    return _START_S + sum(_IMAGE_S + caption_s * bool(record.captions) for record in split.records())


def fits_time_limit(split: Split, rules: Rules, phase: PhaseSettings) -> bool:
    """Counts on one core, since the workers of the default queue are shared."""
    return estimated_cpu_s(split, rules) <= deadline_s(phase.execution_time_limit)
