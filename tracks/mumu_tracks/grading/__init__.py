"""From stored replies to results and their report."""
