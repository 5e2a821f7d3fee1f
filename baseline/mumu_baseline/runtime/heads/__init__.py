"""Layers on the shared image features, one for each task that is not generated as text."""
