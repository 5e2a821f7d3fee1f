"""Run a competition on Codabench: upload and verify it, pull its submissions, and post their scores.

The names that the manual shows are the public API. Everything else may change.
"""

from mumu.codabench.client import Platform
from mumu.codabench.pulling import PulledPhase, pull_phase

__all__ = ["Platform", "PulledPhase", "pull_phase"]
