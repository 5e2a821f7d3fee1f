"""The reference_data of each phase."""

import json
from collections.abc import Mapping
from pathlib import Path

from mumu.bundle.archive import under
from mumu.bundle.downloads import Download, id_list
from mumu.bundle.kit import rules_file
from mumu.bundle.settings import SCORED_PHASES, Phases
from mumu_data.challenge import VALIDATION
from mumu_scoring.common.archives import Files
from mumu_scoring.common.codabench_worker import REPRODUCTION_MARKER, SEALED_IDS, SEALED_RULES, storage_name
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.reference.stored import Reference
from mumu_scoring.rules import Rules


def prepare_references(
    downloads: Mapping[str, Download], rules: Rules, folder: Path, progress: Progress
) -> dict[str, Reference]:
    """Bring the references in `folder` up to date."""
    return {name: _prepare(downloads[name], rules, folder / name, progress) for name in SCORED_PHASES}


def _prepare(download: Download, rules: Rules, out: Path, progress: Progress) -> Reference:
    from mumu_scoring.reference.preparing import prepare_reference

    def named(stage: str, done: int, total: int) -> None:
        progress(f"{download.name}: {stage}", done, total)

    reference = prepare_reference(
        download.split.folder,
        out,
        rules=rules,
        hidden=download.secret,
        skip=rules.unweighted_metrics,
        progress=named,
    )
    if not reference.gives_final:
        raise MumuError(
            f"The split {download.name} cannot give a final score: {' and '.join(reference.gaps)}. Codabench "
            "ranks a missing score first. Add such labels, or give that task the weight 0 in a --rules file."
        )
    return reference


def reference_data(
    references: Mapping[str, Files], downloads: Mapping[str, Download], rules: Rules, phases: Phases
) -> Files:
    by_phase = dict(references)
    if phases.reproduction.enabled:
        sample = [picture.image_id for picture in downloads[VALIDATION].sample(phases.reproduction.images)]
        marker = json.dumps({"format_version": 1, "image_ids": sample}).encode()
        by_phase["reproduction"] = references[VALIDATION] | {REPRODUCTION_MARKER: marker}
    for name in phases.sealed():
        by_phase[name] = {SEALED_IDS: id_list(downloads[name].pictures), SEALED_RULES: rules_file(rules)}
    files: Files = {}
    for phase, content in by_phase.items():
        files |= under(f"reference_data/{storage_name(phase)}", content)
    return files
