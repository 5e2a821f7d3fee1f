"""Check a submission with the scorer's own rules."""

import argparse
from pathlib import Path

import kit

from mumu_scoring import validate_submission


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("submission", type=Path, help="a ZIP, a folder or a bare predictions.json")
    expected = parser.add_mutually_exclusive_group()
    expected.add_argument("--phase", help="validation, public_test or final_test")
    expected.add_argument("--images", type=Path, help="the folder of images that it must cover")
    options = parser.parse_args()

    ids = None
    if options.phase:
        ids = kit.phase_ids(options.phase)
    elif options.images:
        ids = list(kit.images_of(options.images))
    validation = validate_submission(
        options.submission, image_ids=ids, rules=kit.competition_rules(), check_name=True
    )
    print(validation.report())
    if ids is None:
        print("The image ids were not checked. Add --phase or --images for that.")
    return 0 if validation.ok else 1


if __name__ == "__main__":
    kit.run(main)
