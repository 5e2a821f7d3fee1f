"""The project's one set of plural rules. The packer puts its source in place of this file."""

from mumu_scoring.common.plurals import singular

__all__ = ["singular"]
