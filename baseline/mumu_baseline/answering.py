"""A run's model as an answerer of free questions, for the QA tracks."""

from collections.abc import Sequence
from pathlib import Path

from mumu_baseline.assembly import Assembly, load_trained
from mumu_baseline.families.spec import Part
from mumu_baseline.runs import load_run
from mumu_baseline.runtime.images import as_rgb
from mumu_baseline.runtime.model import best_device


class Answerer:
    def __init__(self, assembly: Assembly) -> None:
        precision = assembly.settings.predict.precision
        self._backbone = assembly.model.for_inference(precision, best_device(precision)).backbone
        self._assembly = assembly

    def answer(self, parts: Sequence[Part], max_new_tokens: int) -> str:
        """Answer greedily."""
        parts = [part if isinstance(part, str) else as_rgb(part) for part in parts]
        assembly = self._assembly
        with assembly.model.predicting():
            return assembly.family.answer(self._backbone, assembly.processor, parts, max_new_tokens)


def load_answerer(run_folder: Path | str, *, adapted: bool = True) -> Answerer:
    """Without `adapted`, the run's model as it was before fine-tuning."""
    return Answerer(load_trained(load_run(run_folder), adapted=adapted))
