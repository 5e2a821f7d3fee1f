"""Putting a run's model together: the base, LoRA, the tag head and the learned weights."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from mumu_baseline.config import TrainConfig
from mumu_baseline.pretrained import load_base
from mumu_baseline.runs import BASE_FOLDER, BEST_FILE, Run
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.settings import Limits, Settings
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import NAMESPACES


@dataclass
class Assembly:
    model: UnifiedModel
    settings: Settings
    processor: Any
    lora: Any = None

    def learned(self) -> dict[str, nn.Parameter]:
        return {
            name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad
        }

    def snapshot(self) -> dict[str, torch.Tensor]:
        return {name: value.detach().cpu().contiguous().clone() for name, value in self.learned().items()}

    def restore(self, weights: dict[str, torch.Tensor], source: Path) -> None:
        shapes = {name: value.shape for name, value in self.learned().items()}
        if shapes != {name: value.shape for name, value in weights.items()}:
            raise MumuError(f"{source} does not fit the run's config and base model. Was either changed?")
        self.model.load_state_dict(weights, strict=False)


def _settings(run: Run, architecture: Any) -> Settings:
    rules = run.rules
    limits = Limits(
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
        trained_categories=run.info.categories,
        predict=run.config.predict,
    )


def assemble(run: Run) -> Assembly:
    """The model as it is before the first step."""
    name = run.info.base_model or str((run.folder / BASE_FOLDER).resolve())
    base = load_base(name, run.info.base_revision, run.config.model)
    settings, train = _settings(run, base.architecture), run.config.train
    torch.manual_seed(train.seed)
    try:
        assembly = Assembly(
            UnifiedModel(base.network, base.processor.tokenizer, settings), settings, base.processor
        )
    except ValueError as error:
        raise MumuError(f"Cannot use {name}: {error}.") from error
    learns_anything = run.info.plan.steps > 0
    base.network.requires_grad_(False)
    if learns_anything and train.lora.rank:
        assembly.lora = _add_lora(base.network, train)
    elif learns_anything:
        for part in _learning_parts(base.network, train):
            part.requires_grad_(True)
    return assembly


def _learning_parts(network: Any, train: TrainConfig) -> list[nn.Module]:
    if not train.freeze_image_encoder:
        return [network]
    is_florence = network.config.model_type == "florence2"
    return [
        network.model.language_model if is_florence else network.get_decoder(),
        network.get_output_embeddings(),
    ]


def _add_lora(network: Any, train: TrainConfig) -> Any:
    from peft import LoraConfig, LoraModel

    inside = {module for part in _learning_parts(network, train) for module in part.modules()}
    inside.discard(network.get_output_embeddings())
    names = [
        name for name, module in network.named_modules() if module in inside and isinstance(module, nn.Linear)
    ]
    for target in train.lora.targets:
        if not any(name.endswith(f".{target}") for name in names):
            choices = ", ".join(sorted({name.rsplit(".", 1)[-1] for name in names}))
            raise MumuError(
                f'train.lora.targets: no layer that learns is called "{target}". There are: {choices}.'
            )
    endings = tuple(f".{target}" for target in train.lora.targets) or ("",)
    config = LoraConfig(
        r=train.lora.rank,
        lora_alpha=train.lora.alpha,
        lora_dropout=train.lora.dropout,
        target_modules=[name for name in names if name.endswith(endings)],
    )
    return LoraModel(network, config, "default")


def checkpoint_activations(network: Any) -> None:
    network.activation_checkpointing_enable()
    if network.config.model_type == "florence2":
        # transformers leaves out Florence-2's image encoder, which holds most of the activations.
        for stage in network.model.vision_tower.blocks:
            for block in stage:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def halve_frozen_layers(network: Any, dtype: torch.dtype) -> None:
    """Mixed precision would otherwise cast these weights again at every call."""
    embeddings = network.get_input_embeddings().weight
    for module in network.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and module.weight is not embeddings:
            module.to(dtype)


def save_best(run: Run, assembly: Assembly, thresholds: dict[str, float]) -> None:
    with atomic_file(run.folder / BEST_FILE) as scratch:
        save_file(assembly.snapshot(), scratch, metadata={"thresholds": json.dumps(thresholds)})


def read_best(run: Run) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """The learned weights of the best validated step, and its thresholds."""
    path = run.folder / BEST_FILE
    if not path.is_file():
        raise MumuError(
            f"{run.folder} has no weights yet. Go on with: mumu train --resume --out {run.folder}"
        )
    try:
        with safe_open(path, "pt") as file:
            return file.get_tensors(), json.loads(file.metadata()["thresholds"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise MumuError(f"{path} is damaged: {error}.") from error


def load_trained(run: Run, *, adapted: bool = True) -> Assembly:
    """A run's best model in float32, with LoRA merged. Without `adapted`, the model before training."""
    best = read_best(run) if adapted else None
    assembly = assemble(run)
    if best is not None:
        assembly.restore(best[0], run.folder / BEST_FILE)
        assembly.settings = msgspec.structs.replace(assembly.settings, thresholds=best[1])
    if assembly.lora is not None:
        assembly.lora.merge_and_unload()
        assembly.lora = None
    assembly.model.requires_grad_(False).eval()
    return assembly
