"""From models and a labelled split to their scores, side by side."""

import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from mumu_baseline.evaluation.comparison import Evaluation, compare, render_comparison
from mumu_baseline.evaluation.models import Model, open_model
from mumu_baseline.evaluation.scored import Bench, Scored
from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.reference.stored import checked_skip
from mumu_scoring.report.files import RESULTS
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import load_split

EVALUATION = FolderKind("evaluation")
EVALUATION_FILE = "evaluation.json"


def evaluate(
    models: Path | str | Iterable[Path | str],
    data: Path | str,
    out: Path | str,
    *,
    skip: Collection[str] = (),
    changes: dict[str, Any] | None = None,
    rules: Rules | None = None,
    allow_unreadable: bool = False,
    progress: Progress = no_progress,
) -> Evaluation:
    """Predict the split `data` with runs, submission folders or ZIPs, and compare each with the first.

    A submission's own code runs. `changes` are laid over each config's `predict` section. The rules are
    those of the first run, unless given. A stopped call goes on, and what is unchanged is not done again.
    """
    opened = [open_model(path, changes) for path in ([models] if isinstance(models, Path | str) else models)]
    if not opened:
        raise MumuError("Name a run, a submission folder or a ZIP to evaluate.")
    split, skipped = load_split(data), checked_skip(skip)
    rules = rules or next(filter(None, (model.rules for model in opened)), None) or load_rules()
    with write_output(out, EVALUATION, [data, *(model.path for model in opened)]) as folder:
        bench = Bench.prepare(split, rules, skipped, allow_unreadable, progress)
        scored = {name: Scored(model, bench) for name, model in zip(_names(opened), opened, strict=True)}
        for name, each in scored.items():
            (own := folder / name if len(scored) > 1 else folder).mkdir(exist_ok=True)
            for file in RESULTS.members:
                shutil.copyfile(each.folder / file, own / file)
        evaluation = compare(scored, bench)
        if len(scored) > 1:
            write_text(folder / evaluation.page, render_comparison(evaluation, scored, bench))
        write_json(folder / EVALUATION_FILE, msgspec.to_builtins(evaluation))
    return evaluation


def _names(models: Sequence[Model]) -> list[str]:
    """The shortest endings of their paths that tell them apart. Each can name a folder."""
    parts = [model.path.resolve().parts[1:] for model in models]
    for length in range(1, 4):
        names = ["-".join(each[-length:]) for each in parts]
        if len({*map(str.casefold, names), EVALUATION_FILE}) == len(names) + 1:
            return names
    return [f"{number}-{each[-1]}" for number, each in enumerate(parts, start=1)]
