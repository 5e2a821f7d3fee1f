"""What the image-text models of both libraries share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.rules import ClipRules

if TYPE_CHECKING:
    from PIL.Image import Image

TextBatch = tuple[Sequence[int], Callable[[], Any]]
"""Positions in a list of texts, and a function that returns their embeddings. Any thread may call it."""


class ImageTextModel(ABC):
    """A network in float32, on a GPU if there is one."""

    def __init__(self, network: Any, name: str) -> None:
        import torch

        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.network = network.float().eval().requires_grad_(False).to(self.device)
        self._name = name

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights' values. Their names, order and file format play no part."""
        digests = (
            hashlib.sha256(weights.cpu().contiguous().numpy()).digest()
            for weights in self.network.parameters()
        )
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()

    @property
    def engine(self) -> str:
        return f"{self._name}, weights {self.fingerprint[:12]}"

    @abstractmethod
    def embed_images(self, images: Sequence["Image"]) -> Any:
        """A tensor with a row for each image."""

    @abstractmethod
    def text_batches(self, texts: Sequence[str], *, plain: bool) -> Iterator[TextBatch]:
        """Batches that cover `texts`. Plain ones are padded to the full context, as the library would."""


def unavailable(rules: ClipRules, cause: str) -> OrganizerError:
    if rules.library == "open_clip":
        name = f"{rules.model} ({rules.pretrained})" if rules.pretrained else rules.model
        local = "a weights file in captioning.clip.pretrained"
    else:
        name, local = rules.model, "a folder in captioning.clip.model"
    return OrganizerError(
        f"CLIPScore needs the {rules.library} model {name}, which cannot be loaded.\n  {cause}\n"
        f"Run `mumu setup` where the model can be downloaded, or name {local} of a rules file. "
        "--skip clipscore goes on without it, and without a final score."
    )


def local_copy(name: str) -> Path | None:
    """The file or folder that `name` is the path of, or its namesake in the cache's `models` folder.

    A reference keeps the path that it was prepared with, and may be scored on another machine.
    """
    if (path := Path(name).expanduser()).exists():
        return path
    return moved if (moved := cache_folder() / "models" / path.name).exists() and path.name else None
