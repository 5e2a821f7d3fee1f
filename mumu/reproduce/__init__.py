"""Rerunning a team's package on one's own machine: `mumu_ingestion` runs it, and `mumu_scoring` judges.

The names in `__all__` are the public API. Everything else may change.
"""

from mumu.reproduce.running import ReproductionOptions, reproduce_submission

Options = ReproductionOptions
"""Its name in the first release."""

__all__ = ["Options", "ReproductionOptions", "reproduce_submission"]
