"""Teaching classes without boxes: an image-text model classifies crops of unlabelled proposals (ViLD)."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align

from mumu_baseline.classes import embed_texts, load_dual_encoder
from mumu_baseline.config import BoxConfig
from mumu_baseline.data.batches import Batch
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.images import load_image, to_pixels
from mumu_baseline.runtime.models.box_head import BoxHead, DenseFeatures
from mumu_baseline.runtime.models.box_ops import box_area, flip_boxes, gather_rows, nms_mask, pairwise_iou
from mumu_baseline.runtime.settings import Category, Settings
from mumu_baseline.runtime.vocabulary import Vocabulary
from mumu_scoring.common.atomic import atomic_file

_CANDIDATES = 64
_MIN_AREA = 0.004
_SAME_OBJECT_IOU = 0.4
_CROP_MARGIN = 0.08
_LOGIT_SCALE = 100


class CropTeacher:
    def __init__(self, config: BoxConfig, settings: Settings, stored: Path | None) -> None:
        """With cached features an image never changes, so its crops are embedded once, into `stored`."""
        assert settings.box_head is not None
        self.config, self.architecture, self.stored = config, settings.architecture, stored
        classes = settings.box_head.classes
        vocabulary = Vocabulary([*settings.trained_categories, *(Category(name=name) for name in classes)])
        self._class_embeddings = embed_texts(config.teacher, list(map(vocabulary.display_name, classes)))

    @torch.no_grad()
    def __call__(self, head: BoxHead, dense: DenseFeatures, batch: Batch) -> tuple[Tensor, Tensor]:
        """Crops [images, crops, 4] and the teacher's logits [images, crops, classes]."""
        assert batch.box_queries is not None
        rows, flipped, labelled = batch.box_queries[:3]
        boxes = self._choose_crops(head, dense, labelled)
        if self.stored is None:
            embeddings = self._embed(torch.stack([batch.images[row] for row in rows]), boxes)  # type: ignore[misc]
        else:
            pairs = zip(rows, flip_boxes(boxes, flipped), strict=True)
            crops = [self._load_or_embed(self.stored, batch.infos[row].path, chosen) for row, chosen in pairs]
            boxes, embeddings = (torch.stack(column).to(boxes.device) for column in zip(*crops, strict=True))
            boxes = flip_boxes(boxes, flipped)
        self._class_embeddings = self._class_embeddings.to(embeddings.device)
        return boxes, _LOGIT_SCALE * embeddings @ self._class_embeddings.T

    def _choose_crops(self, head: BoxHead, dense: DenseFeatures, labelled: Tensor) -> Tensor:
        """The most confident proposals that have no label and are large enough to recognise."""
        boxes, scores = head.propose(dense, _CANDIDATES)
        is_new = (pairwise_iou(boxes, labelled) < _SAME_OBJECT_IOU).all(dim=2) & (box_area(boxes) > _MIN_AREA)
        scores, order = (scores * box_area(boxes) ** 0.15 + is_new).sort(descending=True, stable=True)
        boxes = gather_rows(boxes, order)
        kept = nms_mask(pairwise_iou(boxes, boxes) > _SAME_OBJECT_IOU)
        return gather_rows(
            boxes, (scores * kept).topk(min(self.config.teacher_crops, scores.shape[1])).indices
        )

    def _load_or_embed(self, folder: Path, image: Path, boxes: Tensor) -> tuple[Tensor, Tensor]:
        file = folder / f"{digest_of(str(image.resolve()))}.safetensors"
        if not file.is_file():
            pixels = torch.from_numpy(
                to_pixels(load_image(image, self.architecture.image_size)[0], self.architecture)
            )
            with atomic_file(file) as scratch:
                save_file(
                    {"boxes": boxes.clone(), "embeddings": self._embed(pixels[None], boxes[None])[0]}, scratch
                )
        stored = load_file(file)
        return stored["boxes"], stored["embeddings"].float()

    def _embed(self, pixels: Tensor, boxes: Tensor) -> Tensor:
        """uint8 [images, 3, size, size] and [images, crops, 4] -> unit vectors [images, crops, width]"""
        network, processor = load_dual_encoder(self.config.teacher)
        statistics = torch.tensor([processor.image_processor.image_mean, processor.image_processor.image_std])
        mean, std = statistics[..., None, None].to(network.device, non_blocking=True)
        images = (pixels.to(network.device, non_blocking=True) / 255 - mean) / std
        margins = _CROP_MARGIN * (boxes[..., 2:] - boxes[..., :2])
        wider = (boxes + torch.cat([-margins, margins], dim=-1)).clamp(0, 1).to(images) * pixels.shape[-1]
        crops = roi_align(images, list(wider), self.config.teacher_crop_size, sampling_ratio=2, aligned=True)
        features = network.get_image_features(
            crops.to(network.dtype), interpolate_pos_encoding=True
        ).pooler_output
        return functional.normalize(features.float()).unflatten(0, boxes.shape[:2]).to(boxes.device)
