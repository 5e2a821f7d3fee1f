"""From source data sets to a challenge: importers, splitting and the demo set.

The names that the manual shows are the public API. Everything else may change.
"""

from mumu_data.challenge import Challenge, load_challenge
from mumu_data.demo import ensure_demo, make_demo

__all__ = ["Challenge", "ensure_demo", "load_challenge", "make_demo"]
