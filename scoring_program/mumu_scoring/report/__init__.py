"""The page and the figures that explain a score."""
