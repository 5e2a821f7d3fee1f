"""Finding a checkpoint by name or in a folder, and loading all of its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from mumu_baseline.config import TINY_CONFIG, ModelConfig
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_json


class ModelUnavailableError(MumuError):
    def __init__(self, name: str, reason: str) -> None:
        self.cause = f"Cannot get the model {name}: {reason}"
        super().__init__(
            f"{self.cause}\nDownload it elsewhere and pass its folder as --model. Or take "
            f"--config smolvlm-256m (other pretrained weights) or --config {TINY_CONFIG} (no download)."
        )


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def check_weights(name: str, **problems: list[str]) -> None:
    """Fail on any kind of weight that does not fit: it would stay random, or be lost, in silence."""
    lines = [
        f"\n  {len(keys)} {kind.replace('_', ' ')}, such as {', '.join(sorted(keys)[:5])}"
        for kind, keys in problems.items()
        if keys
    ]
    split_keys = (key.partition(".") for key in problems.get("left_over", ()))
    if prefix := next((first for first, _, rest in split_keys if rest in problems.get("missing", ())), None):
        lines.append(f'\nIts keys start with "{prefix}.". Save the model without its wrapper.')
    if lines:
        raise MumuError(f"The weights of {name} do not fit its config.{''.join(lines)}")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A name on the hub, or a folder."""
    revision: str | None = None

    def __post_init__(self) -> None:
        # Whatever is wrong with a checkpoint is an error here, so transformers' reports are only noise.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

    def file(self, file: str) -> Path | None:
        try:
            found = cached_file(
                self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        except Exception as error:  # The hub client raises HTTP, OS and value errors.
            raise ModelUnavailableError(self.name, first_line(error)) from error
        return Path(found) if found else None

    @cached_property
    def config_file(self) -> Path:
        name, path = self.name, Path(self.name)
        is_path = path.is_absolute() or path.exists() or name.startswith(".") or name.count("/") > 1
        if is_path and not path.is_dir():
            raise ModelUnavailableError(name, "there is no such folder.")
        if (found := self.file("config.json")) is None:
            raise ModelUnavailableError(name, "it has no config.json, or the hub cannot be reached.")
        return found

    @cached_property
    def config(self) -> dict[str, Any]:
        if not isinstance(config := read_json(self.config_file), dict):
            raise MumuError(f"{self.config_file} is not a model's config.")
        return config

    def load(self, auto_class: Any) -> Any:
        """A processor or the like. No code of the checkpoint's runs."""
        return auto_class.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)

    def load_network(self, auto_class: Any, *, whole: bool = True, **options: Any) -> Any:
        """Without `whole`, the checkpoint may hold more than the network, such as a classifier."""
        network, report = auto_class.from_pretrained(
            self.name,
            revision=self.revision,
            trust_remote_code=False,
            use_kernels=False,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
        # A ViT's pooler is not saved with its classifier, and nothing here reads it.
        missing = [key for key in report["missing_keys"] if whole or not key.startswith("pooler.")]
        left_over = list(report["unexpected_keys"]) if whole or missing else []
        check_weights(self.name, missing=missing, left_over=left_over)
        return network


def locate(model: ModelConfig) -> Checkpoint:
    """The model's absolute folder, or its name and the commit that the name stands for now."""
    name = model.name or ""
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    folder = Checkpoint(name, model.revision).config_file.parent
    return Checkpoint(str(folder.resolve())) if Path(name).is_dir() else Checkpoint(name, folder.name)
