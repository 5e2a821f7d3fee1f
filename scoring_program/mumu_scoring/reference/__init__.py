"""A reference: what scoring needs of a split, with the rules frozen in."""
