"""The scoring program of a sealed phase. It has no labels: it validates an upload, and gives a receipt."""

import sys
from pathlib import Path

from mumu_scoring import load_rules, validate_submission
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.codabench_worker import upload_folder
from mumu_scoring.common.errors import NOT_TO_BLAME, explain_fault
from mumu_scoring.common.textfiles import read_text


def main(given: Path, output: Path) -> int:
    image_ids = read_text(given / "ref" / "image_ids.txt").removesuffix("\n").split("\n")
    rules = load_rules(given / "ref" / "rules.yaml")
    validation = validate_submission(upload_folder(given), image_ids=image_ids, rules=rules)
    lines = [validation.report()]
    if validation.ok:
        # Codabench fails an upload that gets no scores.json, and failed uploads escape the cap.
        write_json(output / "scores.json", {"final": 0})
        lines.append("Received. The 0 is a placeholder: the organizers score this upload after the deadline.")
    sys.stdout.buffer.write("\n\n".join(lines).encode(errors="backslashreplace") + b"\n")
    return 0 if validation.ok else 1


if __name__ == "__main__":
    try:
        sys.exit(main(*map(Path, sys.argv[1:])))
    except Exception as error:  # Python would exit with 1, which means "submission rejected".
        sys.stderr.write(f"{explain_fault(error)}\n{NOT_TO_BLAME}\n")
        sys.exit(2)
