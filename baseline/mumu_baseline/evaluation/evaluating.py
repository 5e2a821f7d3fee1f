"""From models and a labelled split to their scores, side by side."""

import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mumu_baseline.evaluation.comparison import Evaluation, compare, render_comparison
from mumu_baseline.evaluation.predicting import as_config_keys, open_model
from mumu_baseline.evaluation.scoring import Evaluator, cached_reference
from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.reference.stored import checked_skip
from mumu_scoring.report.files import RESULTS
from mumu_scoring.rules import Rules, load_rules, overlay
from mumu_scoring.split import load_split

EVALUATION = FolderKind("evaluation")
EVALUATION_FILE = "evaluation.json"
_MAX_NAME_LENGTH = 60


class Variant(NamedTuple):
    """A model with `predict` options of its own. `name` must suit a folder."""

    path: Path | str
    changes: dict[str, Any] | None = None
    name: str | None = None


def evaluate(
    models: Path | str | Iterable[Path | str | Variant],
    data: Path | str,
    out: Path | str,
    *,
    skip: Collection[str] = (),
    changes: dict[str, Any] | None = None,
    versus: Sequence[dict[str, Any]] = (),
    rules: Rules | None = None,
    allow_unreadable: bool = False,
    sandbox: bool = True,
    with_costs: bool = True,
    file_names: Mapping[str, str] | None = None,
    progress: Progress = no_progress,
) -> Evaluation:
    """Predict the split `data` with runs, submission folders or ZIPs, and compare each with the first.

    A package's code runs in the sandbox, unless it is the baseline's. `changes` are laid over each config's
    `predict` section. Each item of `versus` adds the first model again, with those further changes. The rules
    are those of the first run, unless given. Galleries show `file_names` in place of the split's. A stopped
    call resumes, and what is unchanged is not done again.
    """
    given = [models] if isinstance(models, Path | str | Variant) else models
    variants = [model if isinstance(model, Variant) else Variant(model) for model in given]
    if not variants:
        raise MumuError("Name a run, a submission folder or a ZIP to evaluate.")
    for options in versus:
        name = ",".join(f"{key.partition('.')[2]}={value}" for key, value in as_config_keys(options).items())
        name = re.sub(r"[^\w.,=]+", "-", name).lower()[:_MAX_NAME_LENGTH]
        variants.append(Variant(variants[0].path, overlay(variants[0].changes or {}, options), name))
    opened = [open_model(v.path, overlay(changes or {}, v.changes or {}), sandbox=sandbox) for v in variants]
    split, skipped = load_split(data), checked_skip(skip)
    runs = (model.checkpoint.run for model in opened if model.checkpoint)
    rules = rules or next((run.rules for run in runs if run), None) or load_rules()
    with write_output(out, EVALUATION, [data, *(model.path for model in opened)]) as folder:
        reference = cached_reference(split, rules, skipped, progress)
        shown_names = {
            record.image_id: record.image.removeprefix("images/")
            for record in split.records()
            if not Path(record.image).is_absolute()
        }
        shown_names.update(file_names or {})
        evaluator = Evaluator(split, reference, shown_names, allow_unreadable, with_costs, progress)
        evaluator.predict_variants(opened)
        scored = {}
        for name, model in zip(_names(variants), opened, strict=True):
            scored[name] = evaluator.score(model)
            (report := folder / name if len(opened) > 1 else folder).mkdir(exist_ok=True)
            for file in RESULTS.members:
                shutil.copyfile(scored[name].folder / file, report / file)
        evaluation = compare(scored, evaluator)
        if len(scored) > 1:
            write_text(folder / evaluation.page, render_comparison(evaluation, scored, evaluator))
        write_json(folder / EVALUATION_FILE, msgspec.to_builtins(evaluation))
    return evaluation


def _names(variants: Sequence[Variant]) -> list[str]:
    """The shortest endings of their paths that tell them apart. Each can name a folder."""
    paths = [(v.name,) if v.name else Path(v.path).resolve().parts[1:] for v in variants]
    for length in range(1, 4):
        names = ["-".join(parts[-length:]) for parts in paths]
        if len({*map(str.casefold, names), EVALUATION_FILE}) == len(names) + 1:
            return names
    return [f"{number}-{parts[-1]}" for number, parts in enumerate(paths, start=1)]
