"""Runs a submission's inference.py in a child process, and measures it.

The names in `__all__` are the public API. Everything else may change.
"""

from mumu_ingestion.errors import RunError
from mumu_ingestion.profiling import Profile, profile_package

__all__ = ["Profile", "RunError", "profile_package"]
