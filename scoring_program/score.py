"""Codabench's scoring program: python score.py INPUT OUTPUT"""

import sys

from mumu_scoring.common.errors import NOT_TO_BLAME, explain_fault

if __name__ == "__main__":
    try:
        from mumu_scoring.codabench import main

        sys.exit(main())
    except Exception as error:  # Python would exit with 1, which means "submission rejected".
        sys.stderr.write(f"{explain_fault(error)}\n{NOT_TO_BLAME}\n")
        sys.exit(2)
