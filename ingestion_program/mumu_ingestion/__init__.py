"""Runs a submission's inference.py in a child process, and measures it.

The names that the manual shows are the public API. Everything else may change.
"""

from mumu_ingestion.errors import RunError as RunError
from mumu_ingestion.profiling import Profile as Profile
from mumu_ingestion.profiling import profile_package

__all__ = ["profile_package"]
