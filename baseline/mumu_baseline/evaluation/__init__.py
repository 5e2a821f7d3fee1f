"""Predicting labelled splits with a run."""
