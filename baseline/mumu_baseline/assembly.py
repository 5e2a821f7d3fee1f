"""Putting a run's model together: the base, LoRA, the heads and the learned weights."""

import json
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from mumu_baseline.config import LoraConfig
from mumu_baseline.families.loading import load_base
from mumu_baseline.families.spec import Family, family_named
from mumu_baseline.runs import BASE_FOLDER, BEST_FILE, INHERITED_FILE, Run
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.settings import Architecture, BoxSource, OutputLimits, PredictOptions, Settings
from mumu_baseline.tasks.base import head_task
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import NAMESPACES
from mumu_scoring.submission.collapse import contradicts_itself


class Tuning(msgspec.Struct, frozen=True):
    """What validation chose for a step's weights."""

    thresholds: dict[str, float] = {}
    box_source: BoxSource = "generated"

    def applied_to(self, settings: Settings) -> Settings:
        return msgspec.structs.replace(settings, **msgspec.structs.asdict(self))


@dataclass
class Assembly:
    model: UnifiedModel
    settings: Settings
    processor: Any
    lora: Any = None

    @property
    def family(self) -> Family:
        return family_named(self.settings.architecture.family)

    def learned(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.model.named_parameters() if value.requires_grad}

    def _own(self) -> dict[str, torch.Tensor]:
        """All that the base model does not give: what learns, and the heads' tables."""
        heads = {
            name: value for name, value in self.model.state_dict().items() if not name.startswith("backbone.")
        }
        return heads | self.learned()

    def snapshot(self) -> dict[str, torch.Tensor]:
        return {name: value.detach().cpu().contiguous().clone() for name, value in self._own().items()}

    def restore(self, weights: dict[str, torch.Tensor], source: Path) -> None:
        shapes = {name: value.shape for name, value in self._own().items()}
        if shapes != {name: value.shape for name, value in weights.items()}:
            raise MumuError(f"{source} does not fit the run's config and base model. Was either changed?")
        self.model.load_state_dict(weights, strict=False)


def _settings(run: Run, architecture: Architecture) -> Settings:
    rules = run.rules
    limits = OutputLimits(
        detections=rules.limits.detections_per_image,
        label_characters=rules.upload.label_characters,
        caption_tokens=rules.limits.caption_tokens,
        caption_characters=rules.limits.caption_characters,
    )
    return Settings(
        base_model=run.model_name,
        architecture=architecture,
        limits=limits,
        tags={namespace: rules.tags[namespace] for namespace in NAMESPACES},
        contradictions=tuple(
            (f"quality:{one}", f"quality:{other}")
            for one, other in combinations(rules.tags["quality"], 2)
            if contradicts_itself((one, other))
        ),
        trained_categories=run.info.categories,
        heads=run.info.heads,
        predict=run.config.predict,
    )


def assemble(run: Run) -> Assembly:
    """The model as it is before the first step."""
    base = load_base(run.checkpoint, run.config.model, run.folder / BASE_FOLDER)
    if (run.folder / INHERITED_FILE).is_file():
        base.network.load_state_dict(load_file(run.folder / INHERITED_FILE), strict=False)
    settings, train = _settings(run, base.architecture), run.config.train
    torch.manual_seed(train.seed)
    try:
        assembly = Assembly(UnifiedModel(base.network, base.tokenizer, settings), settings, base.processor)
    except ValueError as error:
        raise MumuError(f"Cannot use {run.checkpoint.name}: {error}.") from error
    base.network.requires_grad_(False)
    if run.info.plan.steps:
        parts = assembly.family.pretrained_parts(
            base.network, with_image_encoder=not train.freeze_image_encoder
        )
        if parts and train.lora.rank:
            assembly.lora, parts = _add_lora(base.network, parts, train.lora), []
        for part in parts + assembly.family.new_parts(base.network):
            part.requires_grad_(True)
    return assembly


def _add_lora(network: Any, parts: list[nn.Module], lora: LoraConfig) -> Any:
    import peft

    inside = {module for part in parts for module in part.modules()} - {network.get_output_embeddings()}
    names = [
        name for name, module in network.named_modules() if module in inside and isinstance(module, nn.Linear)
    ]
    if not names:
        raise MumuError("This model has no linear layer for LoRA to adapt. Set train.lora.rank=0.")
    for target in lora.targets:
        if not any(name.endswith(f".{target}") for name in names):
            choices = ", ".join(sorted({name.rsplit(".", 1)[-1] for name in names}))
            raise MumuError(
                f'train.lora.targets: no layer that learns is called "{target}". There are: {choices}.'
            )
    endings = tuple(f".{target}" for target in lora.targets) or ("",)
    targets = [name for name in names if name.endswith(endings)]
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets
    )
    return peft.LoraModel(network, config, "default")


def save_best(run: Run, assembly: Assembly, tuning: Tuning) -> None:
    metadata = {key: json.dumps(value) for key, value in msgspec.structs.asdict(tuning).items()}
    with atomic_file(run.folder / BEST_FILE) as scratch:
        save_file(assembly.snapshot(), scratch, metadata=metadata)


def read_best(run: Run) -> tuple[dict[str, torch.Tensor], Tuning]:
    """The learned weights of the best validated step, and what was tuned for them."""
    path = run.best_file
    try:
        with safe_open(path, "pt") as file:
            tuned = {key: json.loads(text) for key, text in file.metadata().items()}
            return file.get_tensors(), msgspec.convert(tuned, Tuning)
    except (SafetensorError, AttributeError, ValueError) as error:
        raise MumuError(f"{path} is damaged: {error}.") from error


def load_trained(run: Run, options: PredictOptions | None = None, *, adapted: bool = True) -> Assembly:
    """A run's best model in float32, with LoRA merged. Without `adapted`, the model before training."""
    options = options or run.config.predict
    if options.boxes in ("head", "fused") and not run.info.heads:
        raise MumuError(f"predict.boxes={options.boxes} needs a box head, and {run.folder} has none.")
    best = read_best(run) if adapted else None
    assembly = assemble(run)
    assembly.settings = msgspec.structs.replace(assembly.settings, predict=options)
    if best is not None:
        assembly.restore(best[0], run.best_file)
        assembly.settings = best[1].applied_to(assembly.settings)
        for name in run.info.heads:
            assembly.settings = head_task(name).adapt(
                run.config.head(name), assembly.model, assembly.settings
            )
    if assembly.lora is not None:
        assembly.lora.merge_and_unload()
        assembly.lora = None
    assembly.model.requires_grad_(False).eval()
    return assembly
