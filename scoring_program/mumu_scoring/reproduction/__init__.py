"""Judging a rerun of a submission's inference.py. Running it is the job of `mumu_ingestion`.

The names that the manual shows are the public API. Everything else may change.
"""

from mumu_scoring.reproduction.verdict import read_verdict

__all__ = ["read_verdict"]
