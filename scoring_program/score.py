"""Codabench's scoring program: python score.py INPUT OUTPUT"""

import sys

from mumu_scoring.codabench import main

if __name__ == "__main__":
    sys.exit(main())
