"""Modules that an exported package has in place of those that need further libraries."""
