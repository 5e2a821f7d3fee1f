"""Loading a base model through its family, and finding out how it takes images."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mumu_baseline.config import ModelConfig
from mumu_baseline.families.checkpoints import Checkpoint, ModelUnavailableError, first_line
from mumu_baseline.families.spec import Base, family_of
from mumu_baseline.runtime.backbones.base import as_grid, on_one_grid
from mumu_scoring.common.errors import MumuError

_EVEN_DEPTHS, _STAGES = 4, 3


def load_base(checkpoint: Checkpoint, model: ModelConfig, prepared: Path = Path()) -> Base:
    """`prepared` is the folder that the family's `prepare` wrote."""
    family = family_of(checkpoint)
    try:
        return family.load(checkpoint, model, prepared)
    except MumuError:
        raise
    except OSError as error:
        raise ModelUnavailableError(checkpoint.name, first_line(error)) from error
    except Exception as error:  # Damaged files surface as almost anything.
        raise MumuError(f"Cannot load {checkpoint.name}: {first_line(error)}") from error


def common_facts(images: Any, model: ModelConfig, own_size: int, step: int) -> dict[str, Any]:
    """The fields of an Architecture that follow from an image processor and the config."""
    size = model.image_size or own_size
    if size % step:
        raise MumuError(f"model.image_size must be a multiple of {step} for this model, not {size}.")
    return {
        "image_size": size,
        "size_step": step,
        "mean": tuple(images.image_mean),
        "std": tuple(images.image_std),
        "resample": int(images.resample),
        "tag_width": model.tag_width,
        "tag_pooling": model.tag_pooling,
        "tag_statistics": model.tag_statistics,
    }


def _blocks(module: nn.Module, path: str = "") -> list[str]:
    """The names of the outermost items of layer lists."""
    found: list[str] = []
    for name, child in module.named_children():
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        found += [path + name] if is_item else _blocks(child, f"{path}{name}.")
    return found


@torch.no_grad()
def grid_facts(network: nn.Module, encode: Callable[[Tensor], object], size: int) -> dict[str, Any]:
    """Watch the image encoder run, and choose the layers that make up the grid of features.

    They are four evenly spaced blocks of a ViT, or the last block of each of the last three resolutions.
    """
    outputs: dict[str, Tensor] = {}

    def watch(name: str) -> Any:
        def record(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            value = output[0] if isinstance(output, tuple) else output
            if isinstance(value, Tensor) and value.ndim in (3, 4) and as_grid(value).shape[1] > 1:
                outputs[name] = value

        return network.get_submodule(name).register_forward_hook(record)

    hooks = [watch(name) for name in _blocks(network)]
    try:
        encode(torch.full((1, 3, size, size), 0.5))
    finally:
        for hook in hooks:
            hook.remove()
    names = list({as_grid(value).shape[1]: name for name, value in outputs.items()}.values())[-_STAGES:]
    if len(names) == 1:
        blocks = list(outputs)
        places = sorted({-(-len(blocks) * part // _EVEN_DEPTHS) - 1 for part in range(1, _EVEN_DEPTHS + 1)})
        names = [blocks[place] for place in places]
    grids = on_one_grid([outputs[name] for name in names]) if names else []
    return {"grid_layers": tuple(names), "grid_widths": tuple(grid.shape[-1] for grid in grids)}
