"""Validating a submission: the package, the format and the rules, in one pass."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mumu_scoring.common.codabench_worker import storage_name_problem
from mumu_scoring.predictions import Prediction
from mumu_scoring.rules import Rules, UploadLimits, load_rules
from mumu_scoring.submission.checks import check_contents
from mumu_scoring.submission.collapse import collapse_warnings
from mumu_scoring.submission.columns import Submission, collect
from mumu_scoring.submission.document import Document, parse_exactly, read_document, too_deep
from mumu_scoring.submission.findings import Finding, Findings, Rejected, Unreadable, place
from mumu_scoring.submission.identifiers import check_image_ids
from mumu_scoring.submission.layout import WEIGHT_SUFFIXES, check_layout
from mumu_scoring.submission.package import GB, MB, PREDICTIONS_FILE, Package, open_package
from mumu_scoring.submission.shapes import check_header, salvage_prediction

_DECODER = msgspec.json.Decoder(Prediction)
_KEYS_PER_IMAGE, _KEYS_PER_DETECTION = 7, 3
# A file that is this broken has nothing more to teach, and reading on could exhaust the memory.
_MAX_UNIDENTIFIED_RECORDS = 100_000
# Values under unknown keys are read in Python. This allows three more keys on each of nine million boxes.
_MAX_SPARE_VALUES = 30_000_000
_VALUES_PER_IMAGE, _VALUES_PER_DETECTION = 100, 8


@dataclass(frozen=True)
class Validation:
    faults: list[Finding]
    warnings: list[Finding]
    submission: Submission | None
    """None unless there are no faults."""

    @property
    def ok(self) -> bool:
        return not self.faults

    def report(self) -> str:
        """The findings and the outcome, as text for a person."""
        parts = [*map(str, self.faults), *(f"Warning: {warning}" for warning in self.warnings)]
        if self.submission is None:
            total, kinds = sum(fault.count for fault in self.faults), len(self.faults)
            parts.append(
                f"Rejected: {total:,} fault{'s' * (total != 1)} of {kinds} kind{'s' * (kinds != 1)}."
            )
        else:
            parts.append(
                f"Valid: {len(self.submission.image_ids):,} images, {len(self.submission.scores):,} boxes."
            )
        return "\n\n".join(parts)

    def accepted(self) -> Submission:
        """The submission, or a SubmissionError that lists its faults."""
        if self.submission is None:
            raise Rejected(self.faults)
        return self.submission


def validate_submission(
    path: Path | str,
    *,
    image_ids: Collection[str] | None = None,
    rules: Rules | None = None,
    check_name: bool = False,
) -> Validation:
    """Check a ZIP, a folder or a bare predictions.json. With `image_ids`, exactly those must appear.

    `check_name` is for a ZIP that is yet to be uploaded.
    """
    rules = rules or load_rules()
    findings = Findings()
    name = Path(path).name
    if check_name and name.lower().endswith(".zip") and (problem := storage_name_problem(name)):
        findings.fault("zip_name", problem, "Rename the ZIP.")
    submission = None
    try:
        with open_package(Path(path), rules.upload, findings) as package:
            _check_upload_size(Path(path), package, findings)
            if (predictions := check_layout(package, findings)) is not None:
                document = read_document(package, predictions, rules.upload, findings)
                submission = _check_document(document, image_ids, rules, findings)
    except Unreadable as fault:
        findings.fault(fault.kind, fault.example, fault.advice)
    faults = list(findings.faults.values())
    return Validation(faults, list(findings.warnings.values()), None if faults else submission)


def read_submission(
    path: Path | str, *, image_ids: Collection[str] | None = None, rules: Rules | None = None
) -> Submission:
    """Read a valid submission, or raise SubmissionError."""
    return validate_submission(path, image_ids=image_ids, rules=rules).accepted()


def _check_upload_size(path: Path, package: Package, findings: Findings) -> None:
    """Warn of an upload over 1 GB. Of a folder, only the weights count, since the rest compresses."""
    weights = (name for name in package.files if name.lower().endswith(WEIGHT_SUFFIXES))
    size = path.stat().st_size if package.archive else sum(map(package.size, weights))
    if size > GB:
        example = f"The upload has {size / GB:.2f} GB, and uploads over 1 GB can hang on Codabench."
        findings.warn("large_upload", example, "Store the weights in 16 bits, and leave checkpoints out.")


def _check_document(
    document: Document, image_ids: Collection[str] | None, rules: Rules, findings: Findings
) -> Submission | None:
    header = parse_exactly(document.header, PREDICTIONS_FILE, rules.upload, findings)
    model_info = check_header(header, rules.limits, findings)
    if document.records is None:
        return None
    if not document.records:
        findings.fault("no_predictions", "predictions is empty.", "Give one prediction for each test image.")
        return None
    given_ids: dict[int, str] = {}
    submission = collect(_decode_records(document.records, rules, given_ids, findings), model_info)
    document.records = None  # Frees the file's bytes before the array checks need room.
    check_image_ids(given_ids, image_ids, findings)
    check_contents(submission, rules, findings)
    if not findings.faults:
        findings.warnings |= {warning.kind: warning for warning in collapse_warnings(submission)}
    return submission


def _decode_records(
    records: list[msgspec.Raw], rules: Rules, given_ids: dict[int, str], findings: Findings
) -> Iterator[Prediction]:
    limits, spare_values = rules.upload, 0
    for position, record in enumerate(records):
        check_record_size(record, position, limits)
        text = bytes(record)
        prediction, identified = _decode_sound(text), True
        if prediction is None:
            where = place(position, _image_id_of(text, position, limits))
            prediction, identified = salvage_prediction(
                parse_exactly(text, where, limits, findings), where, findings
            )
            boxes = min(len(prediction.detections), rules.limits.detections_per_image)
            needed = _VALUES_PER_IMAGE + _VALUES_PER_DETECTION * boxes
            spare_values += max(0, sum(map(text.count, (b",", b"[", b"{"))) - needed)
            if spare_values > _MAX_SPARE_VALUES:
                example = f"By {where}, over {_MAX_SPARE_VALUES:,} values have no place in the format."
                raise Unreadable("too_many_values", example, "Leave out unknown keys and surplus boxes.")
        if identified:
            given_ids[position] = prediction.image_id
        elif position - len(given_ids) > _MAX_UNIDENTIFIED_RECORDS:
            raise Unreadable(
                "gave_up", f"Checking stopped at predictions[{position}].", "Fix the faults above."
            )
        yield prediction


def check_record_size(record: msgspec.Raw, position: int, limits: UploadLimits) -> None:
    if len(record) > limits.record_mb * MB:
        example = (
            f"predictions[{position}] takes {len(record) / MB:.1f} MB; the limit is {limits.record_mb:g} MB."
        )
        raise Unreadable("too_large", example, "Keep to the limits on detections, labels and captions.")


def _decode_sound(text: bytes) -> Prediction | None:
    """The fast way, for a record with exactly the format's keys and types."""
    try:
        prediction = _DECODER.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    # Every key has a colon, so a record with no colon to spare repeats no key.
    keys = _KEYS_PER_IMAGE + _KEYS_PER_DETECTION * len(prediction.detections)
    return prediction if text.count(b":") == keys else None


class _Named(msgspec.Struct):
    image_id: str | int


def _image_id_of(text: bytes, position: int, limits: UploadLimits) -> str | int | None:
    try:
        return msgspec.json.decode(text, type=_Named).image_id
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    except RecursionError:
        raise too_deep(place(position, None), limits) from None
