"""Predict, measure, pack and validate a submission. The same as `mumu pack`; see --help."""

import sys

from mumu.cli import main

if __name__ == "__main__":
    main(["pack", *sys.argv[1:]])
