"""What reruns and weight files say about a team's declared figures."""

import logging
from pathlib import Path

import msgspec

from mumu_ingestion import RunError
from mumu_ingestion.weight_headers import count_stored_parameters
from mumu_scoring import ModelInfo, MumuError
from mumu_scoring.reproduction.verdict import VERDICT_FILE, Verdict, read_verdict
from mumu_scoring.submission.package import GB

logger = logging.getLogger(__name__)

# Files also hold buffers, and sometimes a tied matrix twice.
_STORED_EXCESS = 1.1
_FEWEST_BYTES_PER_PARAMETER = 0.25


def read_verdicts(folder: Path) -> dict[str, Verdict]:
    """The verdicts in a folder and below it, by their submission's digest."""
    paths = [folder] if folder.is_file() else sorted(folder.rglob(VERDICT_FILE))
    # A rerun that was killed leaves the team's own files in a hidden scratch folder.
    paths = [path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts)]
    if not paths:
        raise MumuError(f"There is no {VERDICT_FILE} in {folder}. `mumu reproduce` writes one.")
    verdicts: dict[str, Verdict] = {}
    sources: dict[str, Path] = {}
    for path in paths:
        if any(other.parent in path.parent.parents for other in paths):
            logger.warning("%s is left out: it lies inside the folder of another verdict.", path)
            continue
        verdict = read_verdict(path)
        if verdict.advisory or verdict.submission_sha256 is None:
            logger.warning(
                "%s is left out: it is advisory. Run `mumu reproduce` for a binding verdict.", path
            )
        elif (earlier := sources.setdefault(verdict.submission_sha256, path)) != path:
            raise MumuError(f"{earlier} and {path} judge the same submission. Keep the one that counts.")
        else:
            verdicts[verdict.submission_sha256] = verdict
    return verdicts


def measured_figures(verdict: Verdict | None) -> dict[str, float]:
    figures = msgspec.structs.asdict(verdict.measured) if verdict else {}
    return {name: figures[name] for name in ModelInfo.__struct_fields__ if figures.get(name)}


def size_doubts(path: Path, declared: ModelInfo) -> list[str]:
    """Ways in which the weight files contradict the declared size."""
    if path.is_file() and path.suffix.lower() == ".json":
        return ["It is a bare predictions.json, with no weights to compare."]
    try:
        stored = count_stored_parameters(path)
    except RunError as error:
        return [str(error)]
    parameters, doubts = declared.parameters_m * 1e6, []
    claim = f"It declares {declared.parameters_m:g} M parameters, but its weight files"
    if stored.at_least > parameters * _STORED_EXCESS:
        how_many = "" if stored.parameters else "at least "
        doubts.append(f"{claim} hold {how_many}{stored.at_least / 1e6:.4g} M values.")
    if stored.bytes < parameters * _FEWEST_BYTES_PER_PARAMETER:
        doubts.append(f"{claim} have only {stored.bytes:,} bytes.")
    if declared.peak_memory_gb * GB < max(stored.at_least, parameters) * _FEWEST_BYTES_PER_PARAMETER:
        doubts.append(f"It declares {declared.peak_memory_gb:g} GB of memory, too little for its weights.")
    return doubts
