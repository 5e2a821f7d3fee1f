"""Plumbing that every package shares: errors, text files, images, progress and outputs."""
