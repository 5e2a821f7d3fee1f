"""A teacher's view of the objects that no label covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.heads.box import BoxHead
from mumu_baseline.runtime.heads.box.geometry import areas, nms_mask, pairwise_iou, take
from mumu_baseline.runtime.images import open_upright, to_pixels
from mumu_baseline.runtime.settings import Architecture
from mumu_baseline.tasks.box.embeddings import embed_crops, embed_texts, model_cache
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.files import file_stamp

_CANDIDATES = 64
_SMALLEST_AREA = 0.004
_SAME_OBJECT_IOU = 0.4
_MARGIN = 0.08
_LOGIT_SCALE = 100


class TeacherInput(NamedTuple):
    """One image, as the teacher needs it."""

    path: Path
    pixels: Tensor | None
    grid: Tensor
    labelled: Tensor
    """[objects, 4]"""


def _save(file: Path, **tensors: Tensor) -> None:
    with atomic_file(file) as scratch:
        save_file(tensors, scratch)


@dataclass
class Teacher:
    model: str
    texts: Sequence[str]
    crops: int
    crop_size: int
    architecture: Architecture
    memory: Path | None
    """With cached features an image never changes, so the teacher sees it once and its view is kept here."""

    @cached_property
    def _names(self) -> Tensor:
        return embed_texts(self.model, self.texts)

    @torch.no_grad()
    def look(self, head: BoxHead, images: Sequence[TeacherInput]) -> tuple[Tensor, Tensor]:
        """Boxes [images, crops, 4], and the teacher's logits for them [images, crops, names]."""
        if self.memory is None:
            boxes = self._choose(head, images)
            pixels = torch.stack([image.pixels for image in images if image.pixels is not None])
            embeddings = self._embed(pixels, boxes)
        else:
            boxes, embeddings = map(
                torch.cat, zip(*(self._recall(head, each, self.memory) for each in images), strict=True)
            )
        self._names = self._names.to(embeddings.device)
        return boxes, _LOGIT_SCALE * embeddings.float() @ self._names.T

    def _recall(self, head: BoxHead, image: TeacherInput, memory: Path) -> tuple[Tensor, Tensor]:
        file = memory / f"{digest_of(str(image.path.resolve()))}.safetensors"
        if not file.is_file():
            boxes = self._choose(head, [image]).cpu()
            _save(file, boxes=boxes, embeddings=self._cached_embeddings(image.path, boxes))
        seen = load_file(file, str(image.grid.device))
        # Autocast to bfloat16 on a CPU cannot join the stored float16.
        return seen["boxes"], seen["embeddings"].float()

    def _cached_embeddings(self, path: Path, boxes: Tensor) -> Tensor:
        """Runs that differ only in how they learn names choose the same crops, and so share this work."""
        view = self.architecture.image_size, self.architecture.resample, self.crop_size, boxes.tolist()
        file = model_cache(self.model, "crops") / f"{digest_of(file_stamp(path), view)}.safetensors"
        if not file.is_file():
            pixels = torch.from_numpy(to_pixels(open_upright(path)[0], self.architecture))
            _save(file, embeddings=self._embed(pixels[None], boxes))
        return load_file(file)["embeddings"]

    def _embed(self, pixels: Tensor, boxes: Tensor) -> Tensor:
        margins = _MARGIN * (boxes[..., 2:] - boxes[..., :2])
        wider = (boxes + torch.cat([-margins, margins], dim=-1)).clamp(0, 1)
        return embed_crops(self.model, pixels, wider, self.crop_size).to(boxes.device)

    def _choose(self, head: BoxHead, images: Sequence[TeacherInput]) -> Tensor:
        """The likeliest objects that have no label and are large enough to recognise."""
        scan = head.eval().scan(torch.cat([image.grid for image in images]))
        head.train()
        boxes, scores = head.proposals(scan, _CANDIDATES)
        labelled = torch.nn.utils.rnn.pad_sequence([image.labelled for image in images], batch_first=True).to(
            boxes, non_blocking=True
        )
        is_new = (pairwise_iou(boxes, labelled) < _SAME_OBJECT_IOU).all(dim=2) & (
            areas(boxes) > _SMALLEST_AREA
        )
        scores, order = (scores * areas(boxes) ** 0.15 + is_new).sort(descending=True, stable=True)
        boxes = take(boxes, order)
        kept = nms_mask(pairwise_iou(boxes, boxes) > _SAME_OBJECT_IOU)
        return take(boxes, (scores * kept).topk(min(self.crops, scores.shape[1])).indices)
