"""Captions, labels and the little grammar that they need."""
