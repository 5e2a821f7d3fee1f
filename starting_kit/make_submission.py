"""Run a predictor on a folder of images, and pack a validated ZIP to upload."""

import argparse
import json
import sys
import time
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import kit

from mumu_ingestion import RunError, profile_package
from mumu_ingestion.child.loading import load_predictor
from mumu_ingestion.child.worker import plain
from mumu_scoring import MumuError, Prediction, Rules, SubmissionError, validate_submission
from mumu_scoring.common.archives import write_zip
from mumu_scoring.common.codabench_worker import storage_name_problem
from mumu_scoring.common.errors import machine_fault
from mumu_scoring.common.files import is_concealed, value_digest, walk_files
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.outputs import FileKind, claim_output
from mumu_scoring.predictions import SCHEMA_VERSION, ModelInfo, write_predictions
from mumu_scoring.submission.checks import prediction_faults
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.layout import check_layout
from mumu_scoring.submission.package import PREDICTIONS_FILE, Package
from mumu_scoring.submission.predicting import (
    check_unreadable,
    checked_image,
    empty_prediction,
    finished_predictions,
    missing_images,
    predict_into,
)
from mumu_scoring.submission.shapes import check_header, salvage_prediction
from mumu_scoring.text_rules import shorten_caption

FIGURES = ("parameters_m", "gflops_224", "peak_memory_gb")
MEASURED_IMAGES = 8
SECONDS_BETWEEN_LINES = 10
ZIP_COMMENT = "Packed by MUMU's starting kit"


def is_own_zip(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive, archive.open(PREDICTIONS_FILE) as predictions:
        # The first release wrote no comment, and ended its first line so.
        released = predictions.readline(1000).endswith(b'}, "predictions": [\n')
        return released or archive.comment == ZIP_COMMENT.encode()


SUBMISSION = FileKind("submission from the kit", is_own_zip)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="a folder like template/, or its inference.py")
    parser.add_argument(
        "--images", type=Path, required=True, help="a phase's download, or any folder of images"
    )
    parser.add_argument("--out", type=Path, default=Path("submission.zip"), help="default: submission.zip")
    parser.add_argument(
        "--batch-size", type=int, default=8, help="images for each call of predict_batch(); default: 8"
    )
    parser.add_argument(
        "--allow-unreadable", action="store_true", help="give an unreadable image an empty prediction"
    )
    for figure in FIGURES:
        parser.add_argument(
            f"--{figure.replace('_', '-')}", type=float, help="declare it instead of measuring"
        )
    options = parser.parse_args()
    if options.batch_size < 1:
        parser.error("--batch-size must be 1 or more.")
    if problem := storage_name_problem(options.out.name):
        parser.error(problem)
    return options


def package_files(package: Path, out: Path, images: Path) -> dict[str, Path]:
    """What goes into the ZIP beside the predictions: no caches, environments, test images or earlier ZIPs."""

    def is_left_out(name: str) -> bool:
        path = package / name
        earlier_output = "/" not in name and (name == PREDICTIONS_FILE or path.suffix == ".zip")
        is_environment = (path / "pyvenv.cfg").exists()
        return earlier_output or is_environment or is_concealed(name) or path.resolve() in (out, images)

    return {name: package / name for name in walk_files(package, skip=is_left_out)}


def stop_on_faults(findings: Findings) -> None:
    if findings.faults:
        raise SubmissionError("\n\n".join(map(str, findings.faults.values())))


def check_files(files: dict[str, Path]) -> None:
    """Find a missing file now, and not after hours of predicting."""
    findings = Findings()
    check_layout(Package(files={**files, PREDICTIONS_FILE: Path(PREDICTIONS_FILE)}), findings)
    stop_on_faults(findings)


def model_info(
    predictor: Any, package: Path, images: Iterator[Path], given: dict[str, float]
) -> dict[str, Any]:
    flags = ", ".join(f"--{figure.replace('_', '-')}" for figure in FIGURES)
    if len(given) == len(FIGURES):
        known, source = {}, "your flags"
    elif "torch" in sys.modules or "onnxruntime" in sys.modules:
        try:
            profile = profile_package(package, list(islice(images, MEASURED_IMAGES)))
        except RunError as error:
            raise SubmissionError(f"{error}\nFix that, or declare the figures with {flags}.") from error
        known, source = {figure: getattr(profile, figure) for figure in FIGURES}, f"a run on {profile.device}"
    elif isinstance(getattr(predictor, "model_info", None), dict):
        known, source = predictor.model_info, "the predictor's model_info"
    else:
        raise SubmissionError(
            f"Only PyTorch and ONNX Runtime can be measured. Declare the figures with {flags}."
        )
    figures = json.loads(json.dumps(known | given, default=plain))
    print(f"Declaring {figures}, from {source}{' and your flags' if given and known else ''}.")
    print("The organizers measure the leading models, so check that these are true.")
    return figures


def checked_model_info(figures: dict[str, Any], rules: Rules) -> ModelInfo:
    findings = Findings()
    header = {"schema_version": SCHEMA_VERSION, "model_info": figures, "predictions": []}
    info = check_header(header, rules.limits, findings)
    stop_on_faults(findings)
    assert info is not None
    return info


@contextmanager
def blaming_predictor(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if cause := machine_fault(error):
            raise MumuError(f"{message} {cause}") from error
        traceback.print_exc()
        raise SubmissionError(message) from error


def readable(images: dict[str, Path]) -> Iterator[Path]:
    for path in images.values():
        with suppress(MumuError):
            yield checked_image(path)


class Runner:
    """Calls the predictor, and checks each answer at once."""

    def __init__(self, predictor: Any, rules: Rules) -> None:
        self.predictor, self.rules = predictor, rules
        self.findings, self.last_line = Findings(), time.monotonic()
        self.batches = callable(getattr(predictor, "predict_batch", None))

    def predict(self, batch: dict[str, Path]) -> Iterator[Prediction]:
        paths = list(map(str, batch.values()))
        call = "predict_batch()" if self.batches else "predict()"
        with blaming_predictor(f"{call} failed on {', '.join(paths)}. The predictions so far are kept."):
            given = (
                self.predictor.predict_batch(paths) if self.batches else map(self.predictor.predict, paths)
            )
            answers = json.loads(json.dumps(list(given), default=plain))
        if len(answers) != len(paths) or not all(isinstance(answer, dict) for answer in answers):
            raise SubmissionError(f"{call} must give each image a dict with tags, detections and caption.")
        for (image_id, path), answer in zip(batch.items(), answers, strict=True):
            if isinstance(caption := answer.get("caption"), str):
                limits = self.rules.limits
                answer["caption"] = shorten_caption(caption, limits.caption_tokens, limits.caption_characters)
                if answer["caption"] != " ".join(caption.split()):
                    advice = "Do that in predict(), so that a rerun agrees."
                    self.findings.warn("shortened", f"Shortened the caption of {path.name}.", advice)
            answer["image_id"] = image_id
            if faults := prediction_faults(answer, self.rules):
                raise SubmissionError("\n".join((f"{call} broke the rules on {path}:", *faults)))
            yield salvage_prediction(answer, path.name, self.findings)[0]

    def report(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            print(f"{stage}: {done:,} of {total:,}", flush=True)


def predict_all(runner: Runner, images: dict[str, Path], journal: Path, options: Any) -> Iterator[Prediction]:
    problems = predict_into(
        journal,
        missing_images(journal, images),
        checked_image,
        runner.predict,
        batch_size=options.batch_size if runner.batches else 1,
        progress=runner.report,
    )
    for warning in runner.findings.warnings.values():
        print(f"Warning: {warning}")
    check_unreadable(list(problems), len(images), options.allow_unreadable)
    return chain(finished_predictions(journal, images), map(empty_prediction, problems))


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

    with claim_output(out, SUBMISSION, [package, folder]) as output:
        sys.dont_write_bytecode = True
        with blaming_predictor(f"The predictor in {package} could not be loaded."):
            predictor = load_predictor(package, None)
        given = {name: getattr(options, name) for name in FIGURES if getattr(options, name) is not None}
        info = checked_model_info(model_info(predictor, package, readable(images), given), rules)
        # Predictions are resumed only for the same model and code.
        fingerprints = {name: fingerprint(path) for name, path in files.items() if path.suffix != ".md"}
        journal = output.work_folder / value_digest([fingerprints, rules])[:16]
        predictions = predict_all(Runner(predictor, rules), images, journal, options)
        write_predictions(journal / PREDICTIONS_FILE, info, predictions)
        with output.replacing() as scratch:
            write_zip(scratch, files | {PREDICTIONS_FILE: journal / PREDICTIONS_FILE}, comment=ZIP_COMMENT)
            validation = validate_submission(scratch, image_ids=list(images), rules=rules)
            if not validation.ok:
                raise SubmissionError(f"{validation.report()}\nThe predictions are kept in {journal}.")
    print(validation.report())
    phases = [path.stem for path in kit.KIT.glob("image_ids/*.txt") if set(kit.read_ids(path)) == set(images)]
    use = (
        f"Upload it to the phase of {phases[0]}." if phases else "For an upload, use all of a phase's images."
    )
    print(f"Wrote {out}. {use}")
    return 0


if __name__ == "__main__":
    kit.run(main)
