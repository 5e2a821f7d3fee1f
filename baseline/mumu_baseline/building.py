"""A model from a config and a base model, and choosing which of its weights learn."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mumu_baseline.config import TINY_CONFIG, Config, LoraConfig, TrainConfig
from mumu_baseline.runtime.models import MODELS, EncoderModel, Florence2Model, UnifiedModel
from mumu_baseline.runtime.models.pretrained import ModelError, ModelUnavailableError, Pretrained, first_line
from mumu_baseline.runtime.settings import SETTINGS_FILE, OutputLimits, Settings, read_settings
from mumu_scoring.common.errors import MumuError, machine_fault
from mumu_scoring.rules import NAMESPACES, Rules
from mumu_scoring.submission.collapse import contradicts_itself


class BaseModelUnavailableError(MumuError):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(
            f"{cause}\nDownload it elsewhere and pass its folder as --model. Or take "
            f"--config smolvlm-256m (other pretrained weights) or --config {TINY_CONFIG} (no download)."
        )


@contextmanager
def model_errors(name: object) -> Iterator[None]:
    """Turn whatever loading a model raises into a message. Damaged files surface as almost anything."""
    try:
        yield
    except ModelUnavailableError as error:
        raise BaseModelUnavailableError(str(error)) from error
    except Exception as error:
        if isinstance(error, MumuError) or machine_fault(error):
            raise
        problem = str(error) if isinstance(error, ModelError) else f"Cannot load {name}: {first_line(error)}"
        raise MumuError(problem) from error


def find_base_model(config: Config) -> Pretrained | None:
    """None for a model from scratch."""
    with model_errors(config.model.name):
        return Pretrained(config.model.name, config.model.revision).resolve() if config.model.name else None


def model_class(base: Pretrained) -> type[UnifiedModel]:
    for candidate in MODELS.values():
        if candidate.supports(base.config):
            return candidate
    kind = base.config.get("model_type", "of no stated type")
    raise MumuError(
        f"{base.name} cannot be a base model: its architecture ({kind}) is in none of the families "
        f"{', '.join(sorted(MODELS))}. docs/participate/extending.md tells how to add one."
    )


def rule_settings(rules: Rules) -> dict[str, Any]:
    """The settings that follow from the challenge's rules."""
    limits = rules.limits
    pairs = filter(contradicts_itself, combinations(rules.tags["quality"], 2))
    return {
        "limits": OutputLimits(
            limits.detections_per_image,
            rules.upload.label_characters,
            limits.caption_tokens,
            limits.caption_characters,
        ),
        "tags": {namespace: rules.tags[namespace] for namespace in NAMESPACES},
        "contradictions": tuple((f"quality:{first}", f"quality:{second}") for first, second in pairs),
    }


def create_model(
    config: Config, rules: Rules, base: Pretrained | None, texts: Iterable[str] = ()
) -> UnifiedModel:
    """The model before any training, without a box head. A new tokenizer learns from `texts`."""
    name = f"{config.name} (from scratch)" if base is None else base.name
    torch.manual_seed(config.train.seed)
    with model_errors(name):
        family = Florence2Model if base is None else model_class(base)
        try:
            network, processor, architecture = family.build_network(
                base or Pretrained(""), config.model, texts
            )
        except OSError as error:
            raise ModelUnavailableError(name, first_line(error)) from error
        tasks = () if config.model.scratch else family.pretrained_tasks
        settings = Settings(
            base_model=Path(name).name if Path(name).is_absolute() else name,
            architecture=architecture,
            generates_boxes="detect" in tasks,
            generates_captions="caption" in tasks,
            predict=config.predict,
            **rule_settings(rules),
        )
        return family(network, processor, settings).eval()


def load_from_folder(folder: Path, settings: Settings | None = None, name: object = None) -> UnifiedModel:
    """A checkpoint in float32 on the CPU, ready to be trained or saved again."""
    with model_errors(name or folder):
        settings = settings or read_settings(folder / SETTINGS_FILE)
        if (family := MODELS.get(settings.architecture.family)) is None:
            raise MumuError(f'This MUMU has no model family "{settings.architecture.family}".')
        return family.load(folder, settings, dtype=torch.float32, with_processor=True)


def adapted_modules(model: UnifiedModel, train: TrainConfig) -> list[nn.Module]:
    """The pretrained parts that LoRA adapts, or that learn in full at rank 0."""
    return model.task_modules() + ([] if train.freeze_image_encoder else model.image_encoder_modules())


def learning_rate_key(config: Config, family: str | None = None) -> str:
    """The key that --lr sets: that of the pretrained weights, unless none of them learns."""
    if family is None:
        base = find_base_model(config)
        family = model_class(base).family if base else Florence2Model.family
    only_new_layers = MODELS[family] is EncoderModel and config.train.freeze_image_encoder
    return "head_learning_rate" if only_new_layers else "learning_rate"


def make_trainable(model: UnifiedModel, train: TrainConfig) -> Any:
    """Freeze what does not learn, and add LoRA. Returns peft's wrapper, which can merge it, or None."""
    model.network.requires_grad_(False)
    modules, lora = adapted_modules(model, train), None
    if modules and train.lora.rank:
        modules, lora = [], _add_lora(model.network, modules, train.lora)
    for module in modules + model.new_modules():
        module.requires_grad_(True)
    return lora


def _add_lora(network: Any, modules: list[nn.Module], lora: LoraConfig) -> Any:
    import peft

    layers = {layer for module in modules for layer in module.modules()} - {network.get_output_embeddings()}
    names = [
        name for name, layer in network.named_modules() if layer in layers and isinstance(layer, nn.Linear)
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


def trained_state(model: UnifiedModel) -> dict[str, torch.Tensor]:
    """All that training changes: the parameters that learn, and buffers such as batch statistics."""
    persistent = model.state_dict().keys()
    parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
    buffers = {name: value for name, value in model.named_buffers() if name in persistent}
    return {name: value.detach().cpu().clone() for name, value in (parameters | buffers).items()}


def load_trained_state(model: UnifiedModel, state: dict[str, torch.Tensor], source: Path) -> None:
    learning = {name for name, value in model.named_parameters() if value.requires_grad}
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    if not learning <= state.keys() or any(shapes.get(name) != value.shape for name, value in state.items()):
        raise MumuError(f"{source} does not fit the run's config and base model. Was either changed?")
    model.load_state_dict(state, strict=False)
