"""Train one model for tagging, detection and captioning. The same as `mumu train`; see --help."""

import sys

from mumu.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
