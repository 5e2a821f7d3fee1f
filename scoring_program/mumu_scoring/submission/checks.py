"""The rules for tags, captions and detections, one function a rule."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mumu_scoring import text_rules
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.rules import NAMESPACES, Limits, Rules
from mumu_scoring.submission.columns import Submission, collect
from mumu_scoring.submission.document import NOT_FINITE
from mumu_scoring.submission.findings import EXAMPLES_KEPT, FIX, Findings, place, quoted
from mumu_scoring.submission.language import seems_foreign
from mumu_scoring.submission.shapes import salvage_prediction
from mumu_scoring.submission.spice_budget import estimated_tokens, token_budget


def check_contents(submission: Submission, rules: Rules, findings: Findings) -> None:
    for position, image_id in enumerate(submission.image_ids):
        where = place(position, image_id or None)
        for namespace in NAMESPACES:
            _check_tags(getattr(submission.tags[position], namespace), namespace, where, rules, findings)
        _check_caption(submission.captions[position], where, rules.limits, findings)
    _check_detection_counts(submission, rules.limits, findings)
    _check_labels(submission, rules, findings)
    _check_numbers(submission, findings)
    _check_pixel_units(submission, findings)


def prediction_faults(value: Any, rules: Rules) -> list[str]:
    """What is wrong with one prediction, given as plain JSON values."""
    findings = Findings()
    prediction, _ = salvage_prediction(value, "The prediction", findings)
    check_contents(collect([prediction]), rules, findings)
    examples = (example for finding in findings.faults.values() for example in finding.examples)
    return [example.replace("predictions[0]", "The prediction", 1) for example in examples]


def intended_tag(label: str, namespace: str, rules: Rules) -> tuple[str, str] | None:
    """The (namespace, label) that a tag in the wrong case, spacing or namespace stands for."""
    spelled = "_".join(label.lower().replace("-", " ").split())
    for candidate in (namespace, *NAMESPACES):
        if spelled in rules.tags[candidate]:
            return candidate, spelled
    return None


def _check_tags(labels: list[str], namespace: str, where: str, rules: Rules, findings: Findings) -> None:
    vocabulary = rules.tags[namespace]
    if len(set(labels)) < len(labels):
        findings.fault(
            "repeated_tag", f"{where}: tags.{namespace} lists a tag twice.", f"{FIX} drops the repeats."
        )
    for label in labels:
        if label in vocabulary:
            continue
        start = f"{where}: {quoted(label)} is no {namespace} tag."
        meant = intended_tag(label, namespace, rules)
        if meant is None:
            kind = f"unknown_{namespace}_tag"
            shown = kind not in findings.faults or findings.faults[kind].count < EXAMPLES_KEPT
            hint = did_you_mean(label[:40], vocabulary) if shown else ""
            findings.fault(kind, start + hint, f"The {namespace} tags are: {', '.join(vocabulary)}.")
        elif meant[0] == namespace:
            findings.fault("tag_spelling", f'{start} Write "{meant[1]}".', f"{FIX} respells them.")
        else:
            findings.fault(
                "tag_namespace", f'{start} "{meant[1]}" belongs in {meant[0]}.', f"{FIX} moves them."
            )


def _check_caption(caption: str, where: str, limits: Limits, findings: Findings) -> None:
    if len(caption) > limits.caption_characters:
        example = (
            f"{where}: caption has {len(caption):,} characters; the limit is {limits.caption_characters}."
        )
        findings.fault("caption_characters", example, f"{FIX} shortens them.")
        return
    if text_rules.LINE_BREAK.search(caption):
        findings.fault(
            "caption_lines", f"{where}: caption {quoted(caption)} is not one line.", f"{FIX} joins the lines."
        )
    elif control := text_rules.CONTROL.search(caption):
        example = f"{where}: caption holds the control character U+{ord(control[0]):04X}."
        findings.fault("caption_control", example, f"{FIX} turns them into spaces.")
    words = text_rules.caption_tokens(caption)
    tokens = len(words)
    if tokens == 0:
        findings.fault(
            "caption_empty", f"{where}: caption {quoted(caption)} is empty.", "Each needs at least a word."
        )
    elif tokens > limits.caption_tokens:
        example = f"{where}: caption has {tokens} tokens; the limit is {limits.caption_tokens}."
        findings.fault("caption_tokens", example, f"{FIX} shortens them.")
    elif (parsed := estimated_tokens(caption)) > token_budget(tokens):
        example = (
            f"{where}: caption has about {parsed} words and symbols, and SPICE reads {token_budget(tokens)}."
        )
        advice = "Each bracket, sign and 's counts. This limit is MUMU's own, and bounds the time to score."
        findings.warn("caption_symbols", example, advice)
    if tokens and not text_rules.LATIN_LETTER.search(caption):
        example = f"{where}: caption {quoted(caption)} has no Latin letter, so it is not English."
        findings.fault("caption_not_english", example, "Write the captions in English.")
    elif not caption.isascii() and _is_mostly_another_script(caption):
        example = f"{where}: caption {quoted(caption)} is mostly in another script."
        findings.warn("caption_script", example, "It is compared with English references.")
    elif seems_foreign(words):
        example = f"{where}: caption {quoted(caption)} does not look English."
        findings.warn("caption_language", example, "Captions must be English, as their references are.")


def _is_mostly_another_script(caption: str) -> bool:
    return 2 * len(text_rules.LATIN_LETTER.findall(caption)) < len(text_rules.LETTER.findall(caption))


def _check_detection_counts(submission: Submission, limits: Limits, findings: Findings) -> None:
    counts = np.diff(submission.starts)
    for position in np.flatnonzero(counts > limits.detections_per_image).tolist():
        where = place(position, submission.image_ids[position])
        example = f"{where}: {counts[position]:,} detections; the limit is {limits.detections_per_image}."
        findings.fault("too_many_detections", example, f"{FIX} keeps those with the highest scores.")


def _fault_detections(
    submission: Submission,
    faulty: np.ndarray,
    kind: str,
    what: Callable[[int], str],
    advice: str,
    findings: Findings,
) -> None:
    numbers = np.flatnonzero(faulty)
    for number in numbers[:EXAMPLES_KEPT].tolist():
        position = int(np.searchsorted(submission.starts, number, side="right")) - 1
        where = place(position, submission.image_ids[position])
        findings.fault(
            kind, f"{where}, detections[{number - submission.starts[position]}]: {what(number)}", advice
        )
    if len(numbers) > EXAMPLES_KEPT:
        findings.faults[kind].count += len(numbers) - EXAMPLES_KEPT


def _check_labels(submission: Submission, rules: Rules, findings: Findings) -> None:
    longest = rules.upload.label_characters

    def check(kind: str, is_faulty: Callable[[str], bool], what: str, advice: str) -> None:
        def describe(number: int) -> str:
            return f"label {quoted(submission.labels[submission.label_numbers[number]])} {what}."

        faulty = np.array([is_faulty(label) for label in submission.labels], bool)
        if faulty.any():
            _fault_detections(submission, faulty[submission.label_numbers], kind, describe, advice, findings)

    for label in submission.labels:
        if text_rules.CONTROL.search(label):
            example = f"The label {quoted(label)} holds a control character."
            findings.warn("label_control", example, "It may then match no category. Strip it.")
    check("label_empty", lambda label: not label.strip(), "is empty", "Name the object, or drop the box.")
    check("label_case", lambda label: label != label.lower(), "is not lower-case", f"{FIX} lowers them.")
    check(
        "label_length",
        lambda label: len(label) > longest,
        f"has over {longest} characters",
        "Use a short name.",
    )


def _check_numbers(submission: Submission, findings: Findings) -> None:
    scores, boxes = submission.scores, submission.boxes
    finite = np.isfinite(scores) & np.isfinite(boxes).all(axis=1)
    not_finite = "score or bbox_xyxy is not finite (NaN, Infinity or too large, as 1e999 is)."
    _fault_detections(submission, ~finite, "not_finite", lambda _: not_finite, NOT_FINITE, findings)
    _fault_detections(
        submission,
        finite & ((scores < 0) | (scores > 1)),
        "score_range",
        lambda number: f"score is {scores[number]}; it must lie in [0, 1].",
        "Give probabilities, not logits or percentages.",
        findings,
    )
    _fault_detections(
        submission,
        finite & ((boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1])),
        "box_order",
        lambda number: f"bbox_xyxy {boxes[number].tolist()} has x2 < x1 or y2 < y1.",
        "If the boxes are x, y, width, height, write x, y, x + width, y + height.",
        findings,
    )


def _check_pixel_units(submission: Submission, findings: Findings) -> None:
    outside_unit = ((submission.boxes < 0) | (submission.boxes > 1)).any(axis=1)
    in_pixels = np.diff(np.concatenate([[0], np.cumsum(outside_unit)])[submission.starts])
    for position in np.flatnonzero((in_pixels == 0) & (np.diff(submission.starts) > 0)).tolist():
        example = f"{place(position, submission.image_ids[position])}: all coordinates lie in [0, 1]."
        findings.warn(
            "normalized_boxes", example, "Boxes are in pixels. Multiply by the image's width and height."
        )
