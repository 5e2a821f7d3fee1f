"""The optimizer, its learning rates, the moving average of the weights, and the precision of training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from torch import nn
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup_lr_rate

from mumu_baseline.config import TrainConfig
from mumu_baseline.devices import PROCESS_TIMEOUT, fastest_precision
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.models.features import block_names
from mumu_scoring.common.errors import MumuError

_FINAL_LR_FACTOR = 0.02


def training_precision(train: TrainConfig) -> str:
    if train.precision == "float16" and not torch.cuda.is_available():
        raise MumuError("train.precision float16 needs a GPU. On a CPU, take bfloat16 or float32.")
    return fastest_precision() if train.precision == "auto" else train.precision


def make_accelerator(precision: str) -> Any:
    # accelerate keeps one precision for the life of a process, and one process may train several runs.
    AcceleratorState._reset_state()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision={"float32": "no", "bfloat16": "bf16", "float16": "fp16"}[precision],
        kwargs_handlers=[
            # A batch of images that only have tags does not reach the language model.
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
            InitProcessGroupKwargs(timeout=PROCESS_TIMEOUT, backend=backend),
        ],
    )


def cast_frozen_layers(network: Any, dtype: torch.dtype) -> None:
    """Mixed precision would otherwise cast these weights again at every call."""
    embeddings = network.get_input_embeddings().weight
    for module in network.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and module.weight is not embeddings:
            module.to(dtype)


def layer_decay_scales(model: UnifiedModel, decay: float) -> dict[nn.Parameter, float]:
    """The factor on the learning rate of each parameter of the image encoder. Its last block has 1."""
    from timm.optim import param_groups_layer_decay

    encoder: Any = nn.ModuleDict(
        {str(index): module for index, module in enumerate(model.image_encoder_modules())}
    )
    blocks, depth, depths = [f"{name}." for name in block_names(encoder)], 0, {}
    for name, _ in encoder.named_parameters():
        depth = max(
            [depth, *(number for number, block in enumerate(blocks, start=1) if name.startswith(block))]
        )
        depths[name] = depth
    encoder.group_matcher = lambda coarse: depths.__getitem__
    groups = param_groups_layer_decay(encoder, layer_decay=decay)
    return {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}


def make_optimizer(model: UnifiedModel, train: TrainConfig) -> torch.optim.Optimizer:
    """Pretrained weights and LoRA have one rate, and new parts another. Biases and norms do not decay."""
    new = {parameter for module in model.new_modules() for parameter in module.parameters()}
    pretrained = set(model.network.parameters()) - new
    scales = model.learning_rate_scales()
    scales |= layer_decay_scales(model, train.layer_decay) if train.layer_decay < 1 else {}
    grouped: dict[tuple[bool, float, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            key = parameter in pretrained, scales.get(parameter, 1.0), parameter.ndim > 1
            grouped.setdefault(key, []).append(parameter)
    groups = [
        {
            "params": grouped[is_pretrained, scale, is_matrix],
            "peak_lr": scale * (train.learning_rate if is_pretrained else train.head_learning_rate),
            "weight_decay": train.weight_decay if is_matrix else 0.0,
        }
        for is_pretrained, scale, is_matrix in sorted(grouped, reverse=True)
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)


def lr_schedule(steps: int, warmup: float) -> Callable[[int], float]:
    """Linear warm-up, then cosine decay, for steps from 0. As a function, it has no state to save."""
    schedule = get_cosine_with_min_lr_schedule_with_warmup_lr_rate(
        torch.optim.SGD([torch.zeros(1)]), round(warmup * steps), steps, min_lr_rate=_FINAL_LR_FACTOR
    )
    return schedule.lr_lambdas[0]


class WeightAverage:
    """An exponential moving average of the parameters that learn."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        from timm.utils import ModelEmaV3

        self._parameters = nn.ParameterList(value for value in model.parameters() if value.requires_grad)
        self.ema = ModelEmaV3(self._parameters, decay, use_warmup=True)

    def update(self, step: int) -> None:
        self.ema.update(self._parameters, step)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights in this block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for current, average in zip(self._parameters, self.ema.module.parameters(), strict=True):
            current.data, average.data = average.data, current.data
