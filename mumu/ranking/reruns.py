"""What reruns and audits say about an upload, and which of several reruns counts."""

import logging
import math
from collections import defaultdict
from pathlib import Path

from mumu.ranking.entries import COST_ESTIMATED, SEVERAL_RERUNS, STALE_VERDICT, Entry, Rerun, known
from mumu.ranking.jury import NOT_AUDITED, NOT_RERUN, SMALL_SAMPLE
from mumu_scoring import MumuError, Reference
from mumu_scoring.common.errors import listed
from mumu_scoring.metrics.efficiency import efficiency
from mumu_scoring.reproduction.verdict import VERDICT_FILE, Verdict, read_verdict

logger = logging.getLogger(__name__)

_REPORT_FILE = "report.html"


def read_reruns(folder: Path) -> dict[str, list[Rerun]]:
    """The verdicts in a folder and below it, by their submission's digest. Each is named after its folder."""
    paths = [folder] if folder.is_file() else sorted(folder.rglob(VERDICT_FILE))
    # A rerun that was killed leaves the team's own files in a hidden scratch folder.
    paths = [path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts)]
    if not paths:
        raise MumuError(f"There is no {VERDICT_FILE} in {folder}. `mumu reproduce` writes one.")
    reruns = defaultdict(list)
    for path in paths:
        if any(other.parent in path.parent.parents for other in paths):
            logger.warning("%s is left out: it lies inside the folder of another verdict.", path)
            continue
        verdict = read_verdict(path)
        if verdict.advisory or verdict.submission_sha256 is None:
            logger.warning(
                "%s is left out: it is advisory. Run `mumu reproduce` for a binding verdict.", path
            )
        else:
            name = "/".join(path.relative_to(folder).parts[:-1]) or path.resolve().parent.name
            page = str(path.resolve().with_name(_REPORT_FILE))
            reruns[verdict.submission_sha256].append(Rerun(name, page, verdict))
    return dict(reruns)


def weigh_reruns(entry: Entry, reference: Reference) -> None:
    """Choose the rerun that counts, and add its findings."""

    def standing(rerun: Rerun) -> tuple[bool, int]:
        return bool(rerun.verdict.mismatch(reference)), -(rerun.coverage or (0,))[0]

    reruns = [rerun for rerun in entry.reruns if not rerun.verdict.audit]
    if not reruns:
        entry.find(NOT_RERUN, "It has not been rerun yet.")
        return
    reruns.sort(
        key=lambda rerun: (standing(rerun), rerun.verdict.date.timestamp() if rerun.verdict.date else 0)
    )
    first = entry.rerun = reruns[0]
    # A pass gives way to a fuller or more current rerun. Anything else stands until the jury chooses.
    rivals = [
        rerun for rerun in reruns if rerun.verdict.verdict != "pass" or standing(rerun) == standing(first)
    ]
    if not all(_agree(first.verdict, rerun.verdict, reference) for rerun in rivals):
        outcomes = ", ".join(f"{rerun.name} ({rerun.verdict.verdict})" for rerun in reruns)
        key = sorted((rerun.name, rerun.verdict.verdict, sorted(_codes(rerun.verdict))) for rerun in reruns)
        entry.find(SEVERAL_RERUNS, f"Its reruns disagree: {outcomes}. The jury chooses one.", key=key)
    if choice := entry.latest("choose"):
        by_name = {rerun.name: rerun for rerun in reruns}
        if choice.rerun not in by_name:
            raise MumuError(f'The jury chose the rerun "{choice.rerun}", but {entry} has {listed(by_name)}.')
        entry.rerun = by_name[choice.rerun]
    verdict = entry.rerun.verdict
    for reason in verdict.reasons:
        fails = reason.level == "fail"
        # A traceback follows the first line. It has this machine's paths, and teams get this text.
        told = reason.message.partition("\n")[0]
        text = f"The rerun {'failed' if fails else 'needs review'}: {told}"
        entry.find(reason.code, text, excludes=fails, from_rerun=True)
    run, size = entry.rerun.coverage or (0, 0)
    if not entry.rerun.has_answers:
        entry.find(
            NOT_RERUN, "Its rerun answered no image, so nothing shows that its model gave its answers."
        )
    elif run < size:
        text = f"The rerun covers {run:,} of {size:,} images, so other answers may have been replaced."
        entry.find(SMALL_SAMPLE, f"{text} Run all of them.", key=verdict.coverage)
    _check_basis(entry, entry.rerun, reference)
    if estimates := known(verdict.estimated):
        declared, costs = entry.model_info(), reference.rules.efficiency.coefficients
        text = " ".join(
            f"{name} was not measured, and the rerun estimates {value:.3g}."
            for name, value in estimates.items()
        )
        # A correction is in both figures, so only its own question tells whether it answered this estimate.
        if entry.corrected or efficiency(entry.model_info(estimates), costs) != efficiency(declared, costs):
            entry.find(COST_ESTIMATED, f"{text} The jury sets the figure that enters E.", from_rerun=True)


def _codes(verdict: Verdict) -> set[str]:
    return {reason.code for reason in verdict.reasons}


def _agree(verdict: Verdict, other: Verdict, reference: Reference) -> bool:
    ours, theirs = known(verdict.measured), known(other.measured)
    tolerances = {"peak_memory_gb": reference.rules.prizes.memory_tolerance}
    if (verdict.verdict, _codes(verdict), ours.keys()) != (other.verdict, _codes(other), theirs.keys()):
        return False
    return all(math.isclose(ours[name], theirs[name], rel_tol=tolerances.get(name, 1e-4)) for name in ours)


def _check_basis(entry: Entry, rerun: Rerun, reference: Reference) -> None:
    if mismatch := rerun.verdict.mismatch(reference):
        text = (
            f"The verdict {rerun.name} may not hold. {mismatch} `mumu reproduce --rejudge` judges it again."
        )
        entry.find(STALE_VERDICT, text, key=[rerun.name, rerun.verdict.basis, reference.digest])


def weigh_audits(entry: Entry, reference: Reference) -> None:
    """Add the audits' findings. One that answered no image gives way to any that did."""
    audits = [rerun for rerun in entry.reruns if rerun.verdict.audit]
    answered = [audit for audit in audits if audit.has_answers]
    if not answered:
        entry.find(NOT_AUDITED, "It has not been run on the audit set yet.")
    run, size = max(filter(None, (audit.coverage for audit in answered)), default=(0, 0))
    if run < size:
        text = f"The audit covers {run:,} of {size:,} images, so it can miss a drop. Run all of them."
        entry.find(SMALL_SAMPLE, text)
    for audit in answered or audits:
        _check_basis(entry, audit, reference)
        for reason in audit.verdict.reasons:
            # Other messages can quote the team's code, which saw the audit images. Teams get this text.
            told = reason.message if reason.code == "audit_drop" else f"its report has {reason.code}."
            entry.find(reason.code, f"The audit {audit.name} needs review: {told}", key=["audit", reason])
