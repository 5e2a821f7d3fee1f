"""Rerunning a team's package on one's own machine: `mumu_ingestion` runs it, and `mumu_scoring` judges.

The names that the manual shows are the public API. Everything else may change.
"""

from mumu.reproduce.running import Options, reproduce_submission

__all__ = ["Options", "reproduce_submission"]
