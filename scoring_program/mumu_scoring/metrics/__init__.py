"""The metrics, as pure functions of arrays.

Each takes `weights` of shape (images, samples): how often every image counts in every sample. A column of
ones gives the score itself, and drawn columns give a bootstrap.
"""
