"""`mumu label`: teachers add to a split what it lacks."""
