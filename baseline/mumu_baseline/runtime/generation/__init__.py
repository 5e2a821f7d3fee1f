"""Generating captions and boxes as tokens."""
