"""Run a predictor on a folder of images, and pack a validated ZIP to upload."""

import argparse
import json
import os
import sys
import time
import traceback
import zipfile
from pathlib import Path
from typing import IO, Any

import kit

from mumu_ingestion import RunError, profile_package
from mumu_ingestion.child.loading import load_predictor
from mumu_ingestion.child.worker import plain
from mumu_scoring import MumuError, Rules, SubmissionError, validate_submission
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.predictions import SCHEMA_VERSION
from mumu_scoring.submission.checks import prediction_faults
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.layout import check_layout
from mumu_scoring.submission.package import PREDICTIONS_FILE, Package
from mumu_scoring.submission.shapes import check_header
from mumu_scoring.text_rules import shorten_caption

FIGURES = ("parameters_m", "gflops_224", "peak_memory_gb")
MEASURED_IMAGES = 8
SECONDS_BETWEEN_LINES = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="a folder like template/, or its inference.py")
    parser.add_argument(
        "--images", type=Path, required=True, help="a phase's download, or any folder of images"
    )
    parser.add_argument("--out", type=Path, default=Path("submission.zip"), help="default: submission.zip")
    for figure in FIGURES:
        parser.add_argument(
            f"--{figure.replace('_', '-')}", type=float, help="declare it instead of measuring"
        )
    return parser.parse_args()


def package_files(package: Path, out: Path, images: Path) -> dict[str, Path]:
    """What goes into the ZIP beside the predictions: no caches, environments, test images or earlier ZIPs."""
    files = {}
    for parent, folders, names in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if is_wanted_folder(Path(parent, name), images)]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            earlier_output = path.parent == package and (
                path.name == PREDICTIONS_FILE or path.suffix == ".zip"
            )
            if path != out and not earlier_output:
                files[path.relative_to(package).as_posix()] = path
    return dict(sorted(files.items()))


def is_wanted_folder(folder: Path, images: Path) -> bool:
    litter = folder.name.startswith(".") or folder.name in ("__pycache__", "__MACOSX")
    return not litter and folder.resolve() != images and not (folder / "pyvenv.cfg").exists()


def stop_on_faults(findings: Findings) -> None:
    if findings.faults:
        raise SubmissionError("\n\n".join(map(str, findings.faults.values())))


def check_files(files: dict[str, Path]) -> None:
    """Find a missing file now, and not after hours of predicting."""
    findings = Findings()
    check_layout(Package(files={**files, PREDICTIONS_FILE: Path(PREDICTIONS_FILE)}), findings)
    stop_on_faults(findings)


def model_info(predictor: Any, package: Path, images: list[Path], given: dict[str, float]) -> dict[str, Any]:
    flags = ", ".join(f"--{figure.replace('_', '-')}" for figure in FIGURES)
    if len(given) == len(FIGURES):
        found, source = {}, "your flags"
    elif "torch" in sys.modules:
        try:
            profile = profile_package(package, images[:MEASURED_IMAGES])
        except RunError as error:
            raise SubmissionError(f"{error}\nMend that, or declare the figures with {flags}.") from error
        found, source = {figure: getattr(profile, figure) for figure in FIGURES}, f"a run on {profile.device}"
    elif isinstance(getattr(predictor, "model_info", None), dict):
        found, source = predictor.model_info, "the predictor's model_info"
    else:
        raise SubmissionError(f"Only PyTorch models can be measured. Declare the figures with {flags}.")
    figures = json.loads(json.dumps(found | given, default=plain))
    print(f"Declaring {figures}, from {source}{' and your flags' if given and found else ''}.")
    print("The organizers measure the leading models, so check that these are true.")
    return figures


def predict(predictor: Any, image_id: str, path: Path, rules: Rules) -> tuple[dict[str, Any], bool]:
    """One checked prediction, and whether its caption had to be shortened."""
    try:
        answer = json.loads(json.dumps(predictor.predict(str(path)), default=plain))
    except Exception as error:
        traceback.print_exc()
        raise SubmissionError(f"predict() failed on {path}.") from error
    if not isinstance(answer, dict):
        raise SubmissionError(f"predict() must return a dict with tags, detections and caption, for {path}.")
    prediction = answer | {"image_id": image_id}
    caption = prediction.get("caption")
    if isinstance(caption, str):
        limits = rules.limits
        prediction["caption"] = shorten_caption(caption, limits.caption_tokens, limits.caption_characters)
    if faults := prediction_faults(prediction, rules):
        raise SubmissionError("\n".join((f"predict() broke the rules on {path}:", *faults)))
    return prediction, isinstance(caption, str) and prediction["caption"] != " ".join(caption.split())


def write_predictions(
    file: IO[bytes], header: dict[str, Any], predictor: Any, images: dict[str, Path], rules: Rules
) -> None:
    file.write(json.dumps(header)[:-1].encode() + b', "predictions": [\n')
    shortened, last_line = 0, time.monotonic()
    for done, (image_id, path) in enumerate(images.items()):
        prediction, was_long = predict(predictor, image_id, path, rules)
        shortened += was_long
        file.write(b",\n" * bool(done) + json.dumps(prediction, separators=(",", ":")).encode())
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"Predicted {done + 1:,} of {len(images):,} images.", flush=True)
    file.write(b"\n]}\n")
    if shortened:
        print(
            f"Shortened {shortened:,} caption(s) to the limits. Do that in predict(), so that a rerun agrees."
        )


def load(package: Path) -> Any:
    sys.dont_write_bytecode = True
    try:
        return load_predictor(package, None)
    except Exception as error:
        traceback.print_exc()
        raise SubmissionError(f"The predictor in {package} could not be loaded.") from error


def main() -> int:
    options = parse_arguments()
    rules = kit.competition_rules()
    # Loading the predictor changes the working folder, so all paths are made absolute first.
    package, folder, out = (path.resolve() for path in (options.package, options.images, options.out))
    package = package.parent if package.is_file() else package
    if not (package / "inference.py").is_file():
        raise MumuError(f"{options.package} has no inference.py. Name a folder like template/.")
    images = kit.images_of(folder)
    files = package_files(package, out, folder)
    check_files(files)

    predictor = load(package)
    given = {figure: getattr(options, figure) for figure in FIGURES if getattr(options, figure) is not None}
    header = {
        "schema_version": SCHEMA_VERSION,
        "model_info": model_info(predictor, package, list(images.values()), given),
    }
    findings = Findings()
    check_header({**header, "predictions": []}, rules.limits, findings)
    stop_on_faults(findings)

    with atomic_file(out) as scratch:
        with zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for name, path in files.items():
                archive.write(path, name)
            with archive.open(PREDICTIONS_FILE, "w", force_zip64=True) as file:
                write_predictions(file, header, predictor, images, rules)
        validation = validate_submission(scratch, image_ids=list(images), rules=rules)
        if not validation.ok:
            kept = out.with_name(f"{out.stem}-rejected.zip")
            scratch.replace(kept)
            raise SubmissionError(f"{validation.report()}\nThe predictions are kept in {kept}.")
    print(validation.report())
    phases = [path.stem for path in kit.KIT.glob("image_ids/*.txt") if set(kit.read_ids(path)) == set(images)]
    use = f"Upload it to the {phases[0]} phase." if phases else "For an upload, use all of a phase's images."
    print(f"Wrote {out}. {use}")
    return 0


if __name__ == "__main__":
    kit.run(main)
