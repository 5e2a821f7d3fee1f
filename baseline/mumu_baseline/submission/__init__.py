"""From a run to a package, its predictions and the ZIP."""
