"""The companion bundle's scoring program: python score.py INPUT OUTPUT"""

import sys
from pathlib import Path

from mumu_scoring.common.errors import NOT_TO_BLAME, MumuError, explain_fault


def main() -> int:
    if len(sys.argv) != 3:
        sys.stderr.write("Usage: python score.py INPUT OUTPUT\n")
        return MumuError.exit_status
    try:
        from mumu_tracks.codabench.program import score_upload

        scores = score_upload(Path(sys.argv[1]), Path(sys.argv[2]))
    except MumuError as error:
        sys.stderr.write(f"Error: {error}\n")
        return error.exit_status
    except Exception as error:  # Python would exit with 1, which means "submission rejected".
        sys.stderr.write(f"{explain_fault(error)}\n{NOT_TO_BLAME}\n")
        return MumuError.exit_status
    sys.stdout.writelines(f"{key}: {score:.2f}\n" for key, score in scores.items())
    return 0


if __name__ == "__main__":
    sys.exit(main())
