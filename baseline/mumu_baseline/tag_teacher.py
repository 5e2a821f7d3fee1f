"""Tags without labels: an image-text model such as SigLIP compares a photo with each tag's name."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from mumu_baseline.classes import dual_encoder_digest, embed_texts, load_dual_encoder
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.images import UnreadableImageError, load_image
from mumu_baseline.runtime.models.tag_head import rival_logits
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.project_files import cache_folder

# What a photo shows that has none of the tags. Without these, the nearest tag would win on every photo.
_BACKGROUNDS = (
    "person",
    "pet",
    "wild animal",
    "plate of food",
    "thing in close-up",
    "room",
    "building",
    "vehicle",
    "landscape",
    "document",
)
_SETTINGS = {"scene:indoor": "place indoors", "scene:outdoor": "place outdoors"}
_SCALE = 100
_ABSENT, _PRESENT = 0.02, 0.5
_DECODED_SIZE = 384


class TagTeacher:
    """A tag competes with its rivals: the other tags of its namespace, and the backgrounds."""

    def __init__(self, name: str, tag_names: Sequence[str]) -> None:
        self.name = name
        # Such models hardly see blur or noise.
        self.tags = [tag for tag in tag_names if not tag.startswith("quality:")]
        self.columns = list(map(list(tag_names).index, self.tags))
        self._tag_count = len(tag_names)
        self.texts = [_SETTINGS.get(tag) or tag.split(":", 1)[1].replace("_", " ") for tag in self.tags]
        self.texts += _BACKGROUNDS

    @property
    def contradictions(self) -> tuple[tuple[str, str], ...]:
        indoor, outdoor = _SETTINGS
        return ((indoor, outdoor),) if {indoor, outdoor} <= set(self.tags) else ()

    @cached_property
    def rivals(self) -> Tensor:
        """[tags, texts]"""
        groups = [None if tag in _SETTINGS else tag.split(":")[0] for tag in self.tags]
        rows = []
        for row, group in enumerate(groups):
            tags = [other == group and column != row for column, other in enumerate(groups)]
            rows.append(tags + [group is not None or not any(tags)] * len(_BACKGROUNDS))
        return torch.tensor(rows).reshape(len(self.tags), len(self.texts))

    @cached_property
    def _text_embeddings(self) -> Tensor:
        return embed_texts(self.name, self.texts)

    @torch.no_grad()
    def embed(self, images: Sequence[Image.Image]) -> Tensor:
        """A unit vector for each upright RGB image."""
        network, processor = load_dual_encoder(self.name)
        pixels = processor.image_processor(list(images), return_tensors="pt")["pixel_values"]
        features = network.get_image_features(pixels.to(network.device, network.dtype)).pooler_output
        return functional.normalize(features.float()).cpu()

    @cached_property
    def _folder(self) -> Path:
        return cache_folder() / "image-embeddings" / dual_encoder_digest(self.name)

    def embed_file(self, image: Path) -> Tensor:
        """Each file is embedded once on a machine."""
        file = self._folder / f"{digest_of(fingerprint(image))}.safetensors"
        if not file.is_file():
            with atomic_file(file) as scratch:
                save_file({"embedding": self.embed([load_image(image, _DECODED_SIZE)[0]])[0].half()}, scratch)
        return load_file(file)["embedding"].float()

    def similarities(self, embeddings: Tensor) -> Tensor:
        """[images, texts], as logits."""
        return _SCALE * embeddings @ self._text_embeddings.T

    def probabilities(self, embeddings: Tensor) -> Tensor:
        """[images, all tags], with NaN for those that it cannot judge."""
        result = torch.full((len(embeddings), self._tag_count), torch.nan)
        result[:, self.columns] = rival_logits(self.similarities(embeddings), self.rivals).sigmoid()
        return result

    def fill_gaps(self, targets: np.ndarray, images: Sequence[Path]) -> np.ndarray:
        """Answer for the unchecked tags (-1) of [images, tags], for tuning thresholds.

        It decides a tag that has no positive. Of the others it only adds sure negatives:
        tuned on photos of events alone, a threshold would find a parade in any street.
        """
        beliefs = np.full(targets.shape, np.nan)
        for row in np.flatnonzero((targets[:, self.columns] < 0).any(axis=1)).tolist():
            with suppress(UnreadableImageError):
                beliefs[row] = self.probabilities(self.embed_file(images[row])[None])[0].numpy()
        decides = ~(targets == 1).any(axis=0) & ~np.isnan(beliefs)
        return np.select([targets >= 0, decides, beliefs < _ABSENT], [targets, beliefs >= _PRESENT, 0], -1)
