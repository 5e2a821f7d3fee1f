"""Build a Codabench bundle, check it against the platform's rules, and try it as the worker would.

The names that the manual shows are the public API. Everything else may change.
"""

from mumu.bundle.building import build_bundle, write_downloads
from mumu.bundle.check import BundleCheck, check_bundle
from mumu.bundle.settings import Settings, load_settings
from mumu.bundle.trial import Trial, try_bundle

__all__ = [
    "BundleCheck",
    "Settings",
    "Trial",
    "build_bundle",
    "check_bundle",
    "load_settings",
    "try_bundle",
    "write_downloads",
]
