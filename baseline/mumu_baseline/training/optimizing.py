"""The optimizer, its learning rates and the precision of training."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from torch import nn
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup_lr_rate

from mumu_baseline.assembly import Assembly
from mumu_baseline.config import TrainConfig
from mumu_baseline.processes import PATIENCE
from mumu_baseline.runtime.model import cpu_has_bfloat16
from mumu_scoring.common.errors import MumuError

_FINAL_LR_MULTIPLIER = 0.02


def training_precision(train: TrainConfig) -> str:
    if train.precision == "float16" and not torch.cuda.is_available():
        raise MumuError("train.precision float16 needs a GPU. On a CPU, take bfloat16 or float32.")
    if train.precision != "auto":
        return train.precision
    if not torch.cuda.is_available():
        return "bfloat16" if cpu_has_bfloat16() else "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def make_accelerator(precision: str) -> Any:
    # accelerate keeps one precision for the life of a process, and one process may train several runs.
    AcceleratorState._reset_state()
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision={"float32": "no", "bfloat16": "bf16", "float16": "fp16"}[precision],
        kwargs_handlers=[
            # A batch of images that only have tags does not reach the language model.
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
            InitProcessGroupKwargs(timeout=PATIENCE, backend="nccl" if torch.cuda.is_available() else "gloo"),
        ],
    )


def cast_frozen_layers(network: Any, dtype: torch.dtype) -> None:
    """Mixed precision would otherwise cast these weights again at every call."""
    embeddings = network.get_input_embeddings().weight
    for module in network.modules():
        if type(module) is nn.Linear and not module.weight.requires_grad and module.weight is not embeddings:
            module.to(dtype)


def make_optimizer(assembly: Assembly, train: TrainConfig) -> torch.optim.Optimizer:
    """Whatever is trainable learns: pretrained weights and LoRA at one rate, new parts at the other."""
    backbone, groups = assembly.model.backbone, []
    new = {value for part in assembly.family.new_parts(backbone.network) for value in part.parameters()}
    pretrained = set(backbone.parameters()) - new
    for is_pretrained, rate in ((True, train.learning_rate), (False, train.head_learning_rate)):
        own = [value for value in assembly.learned().values() if (value in pretrained) == is_pretrained]
        # Biases and norms do not decay.
        for is_matrix, decay in ((True, train.weight_decay), (False, 0.0)):
            if chosen := [value for value in own if (value.ndim > 1) == is_matrix]:
                groups.append({"params": chosen, "lr": rate, "peak": rate, "weight_decay": decay})
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)


def lr_multiplier(steps: int, warmup: float) -> Callable[[int], float]:
    """Linear warm-up, then cosine decay, for steps from 0. As a function, it has no state to checkpoint."""
    schedule = get_cosine_with_min_lr_schedule_with_warmup_lr_rate(
        torch.optim.SGD([torch.zeros(1)]), round(warmup * steps), steps, min_lr_rate=_FINAL_LR_MULTIPLIER
    )
    return schedule.lr_lambdas[0]
