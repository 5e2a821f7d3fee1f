"""The metrics, as pure functions of arrays.

`weights` has the shape (images, samples), and says how often every image counts in every sample. A column of
ones gives the score itself, and drawn columns give a bootstrap.
"""
