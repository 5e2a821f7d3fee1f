"""Training the box head from boxes, from captions and from a teacher."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from mumu_baseline.runs import WORK_FOLDER, Run
from mumu_baseline.runtime.backbones.base import ImageFeatures, join_features
from mumu_baseline.runtime.heads.box import BoxHead, BoxHeadSettings
from mumu_baseline.runtime.images import mirrored
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.settings import Category, Count, Section, Settings, Share, Weight, Whole
from mumu_baseline.runtime.text.vocabulary import Vocabulary
from mumu_baseline.tasks.base import Loss, Sample, Task
from mumu_baseline.tasks.box import losses
from mumu_baseline.tasks.box.embeddings import embed_texts, find_model
from mumu_baseline.tasks.box.names import Mentions, caption_names, choose_names, general_names, label_of
from mumu_baseline.tasks.box.teacher import Teacher, TeacherInput
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress

SIGLIP = "google/siglip-base-patch16-224"
_PROPOSALS, _REFINED_PROPOSALS, _JITTERED = 48, 12, 16


class BoxConfig(Section, frozen=True):
    """docs/reference/detection.md explains each key."""

    width: Count = 128
    embedding_width: Count = 512
    dropout: Share = 0.1
    text_encoder: str = SIGLIP
    general_names: bool = True
    caption_phrases: bool = False
    caption_weight: Weight = 1.0
    teacher: str = SIGLIP
    teacher_weight: Weight = 1.0
    teacher_crops: Whole = 4
    teacher_crop_size: Count = 160
    teacher_start: Share = 0.3


class BoxTargets(NamedTuple):
    truth: losses.TrueBoxes
    jittered: Tensor
    has_boxes: bool
    exhaustive: Tensor
    mentioned: Tensor | None
    mirror: bool
    """Whether to mirror the cached grid. The boxes here are mirrored already."""
    path: Path
    pixels: Tensor | None
    step: int


def _box_head(model: UnifiedModel) -> BoxHead:
    head = model.heads["box"]
    assert isinstance(head, BoxHead)
    return head


def _embed_categories(
    config: BoxConfig, categories: Sequence[Category], progress: Progress = no_progress
) -> Tensor:
    """A category's synonyms share its row, or the scorer would count their boxes as repeats."""
    spoken = Vocabulary(categories).spoken
    texts = [[spoken(each.name), *map(spoken, each.synonyms)] for each in categories]
    rows = embed_texts(config.text_encoder, [text for own in texts for text in own], progress)
    return torch.stack([own[0] + own.mean(dim=0) for own in rows.split(list(map(len, texts)))]) / 2


class BoxTask(Task):
    Config = BoxConfig
    FIXED_KEYS = ("width", "embedding_width", "text_encoder")

    def __init__(self, run: Run, model: UnifiedModel, settings: Settings) -> None:
        super().__init__(run, model, settings)
        self.config: BoxConfig = run.config.head("box")
        config, train, names = self.config, run.config.train, _box_head(model).own.names
        self.weights = {"proposals": 1, "refinement": 1, "names": 1}
        self.weights |= {"mentions": config.caption_weight, "teacher": config.teacher_weight}
        base = settings.trained_categories
        self._categories = [*base, *(Category(name=name) for name in names[len(base) :])]
        self._positions = {category.name: position for position, category in enumerate(base)}
        self._mentions = Mentions(base, names)
        self._mirrors = train.cache_features and train.flip
        self._teacher = None
        if config.teacher_weight and config.teacher_crops:
            find_model(config.teacher)
            texts = list(map(Vocabulary(self._categories).spoken, names))
            memory = run.folder / WORK_FOLDER / "teacher" if train.cache_features else None
            sizes = config.teacher_crops, config.teacher_crop_size
            self._teacher = Teacher(config.teacher, texts, *sizes, settings.architecture, memory)

    @classmethod
    def head_settings(
        cls, config: BoxConfig, categories: Sequence[Category], captions: Iterable[Sequence[str]]
    ) -> Any:
        general = general_names() if config.general_names else []
        said = caption_names(captions, phrases=config.caption_phrases)
        if not (names := choose_names(categories, [*general, *said])):
            raise MumuError(
                "The box head has no name to look for. Train on boxes or captions, or set heads.box=null."
            )
        return BoxHeadSettings(
            width=config.width,
            embedding_width=config.embedding_width,
            dropout=config.dropout,
            text_width=embed_texts(config.text_encoder, names[:1]).shape[1],
            names=tuple(names),
            base_names=len(categories),
        )

    @classmethod
    def inherited_settings(
        cls, own: BoxHeadSettings, categories: Sequence[Category], earlier: dict[str, Any]
    ) -> BoxHeadSettings:
        """It goes on looking for the names that it knew."""
        names = choose_names(categories, [*earlier["names"], *own.names[own.base_names :]])
        return msgspec.structs.replace(own, names=tuple(names))

    @classmethod
    def adapt(cls, config: BoxConfig, model: UnifiedModel, settings: Settings) -> Settings:
        """Add the listed categories to the table, in place of the names that are their synonyms."""
        trained, head = Vocabulary(settings.trained_categories).known, _box_head(model)
        listed = list(
            {label_of(c): c for c in settings.predict.categories if not trained(label_of(c).split())}.values()
        )
        if not listed:
            return settings
        known, own = Vocabulary(listed).known, head.own
        kept = [row for row, name in enumerate(own.names) if row < own.base_names or not known(name.split())]
        names = (*(own.names[row] for row in kept), *map(label_of, listed))
        added = functional.normalize(_embed_categories(config, listed) - head.text_centre)
        state = head.state_dict() | {"name_embeddings": torch.cat([head.name_embeddings[kept], added])}
        own_settings = settings.heads["box"] | {"names": names, "listed_names": len(listed)}
        settings = msgspec.structs.replace(settings, heads=settings.heads | {"box": own_settings})
        model.set_head("box", settings).load_state_dict(state)
        return settings

    @torch.no_grad()
    def start(
        self, model: UnifiedModel, some_features: Callable[[], list[ImageFeatures]], progress: Progress
    ) -> None:
        head, embeddings = _box_head(model), _embed_categories(self.config, self._categories, progress)
        # A text encoder's embeddings lie in a narrow cone. Without their mean, they differ.
        head.text_centre.copy_(embeddings.mean(dim=0) * (len(embeddings) > 1))
        head.name_embeddings.copy_(functional.normalize(embeddings - head.text_centre.cpu()))
        if self.run.config.train.freeze_image_encoder and (
            grids := [f.grid for f in some_features() if f.grid is not None]
        ):
            head.calibrate(torch.cat(grids).float())

    def inherit(self, head: Any, weights: dict[str, Tensor], earlier: Run, progress: Progress) -> None:
        """Only the table of names is new. The learned weights depend on every other fixed value."""
        embeddings = _embed_categories(self.config, self._categories, progress) - weights["text_centre"]
        head.load_state_dict(weights | {"name_embeddings": functional.normalize(embeddings)})

    def targets(self, sample: Sample, rng: np.random.Generator) -> BoxTargets | None:
        if sample.objects is None and not (sample.captions and (self.config.caption_weight or self._teacher)):
            return None
        mirror = self._mirrors and rng.random() < 0.5
        objects = [
            item for item in sample.objects or () if item.box[2] > item.box[0] and item.box[3] > item.box[1]
        ]
        # The score is a mean over categories, so thirty people in a photo must not drown its one kite.
        counts = Counter(item.name for item in objects if not item.crowd)
        # The last row is padding, so that no tensor is empty.
        weights = np.array([0 if item.crowd else counts[item.name] ** -0.5 for item in objects] + [0])
        boxes = np.array(
            [mirrored(item.box) if mirror else item.box for item in objects] + [(0, 0, 1, 1)]
        ).clip(0, 1)
        truth = losses.TrueBoxes(
            torch.tensor(boxes, dtype=torch.float32),
            torch.tensor([self._positions[item.name] for item in objects] + [0]),
            torch.tensor(weights, dtype=torch.float32),
            torch.tensor([item.crowd for item in objects] + [False]),
        )
        chosen = boxes[
            rng.choice(len(boxes), _JITTERED, p=weights / weights.sum() if weights.any() else None)
        ]
        noise = rng.normal(0, rng.uniform(0.03, 0.2, (_JITTERED, 1)), (_JITTERED, 4)).clip(-0.45, 0.45)
        jittered = torch.tensor(
            chosen + np.tile(chosen[:, 2:] - chosen[:, :2], 2) * noise, dtype=torch.float32
        ).clamp(0, 1)
        exhaustive = torch.zeros(len(self._positions), dtype=torch.bool)
        exhaustive[[self._positions[name] for name in sample.exhaustive]] = True
        mentioned = None
        if sample.captions and self.config.caption_weight:
            mentioned = torch.zeros(len(self._categories), dtype=torch.bool)
            mentioned[self._mentions.within(sample.captions)] = True
        has_boxes = sample.objects is not None and bool(self._positions)
        return BoxTargets(
            truth, jittered, has_boxes, exhaustive, mentioned, mirror, sample.path, sample.pixels, sample.step
        )

    def losses(
        self, model: UnifiedModel, features: list[ImageFeatures], targets: list[BoxTargets]
    ) -> dict[str, Loss]:
        head, device = _box_head(model), model.backbone.device

        def stacked(tensors: Iterable[Tensor]) -> Tensor:
            return pad_sequence(list(tensors), batch_first=True).to(device, non_blocking=True)

        def summed(values: Tensor, counted: Sequence[bool]) -> Loss:
            return Loss((values * torch.tensor(counted).to(device, non_blocking=True)).sum(), sum(counted))

        seen = self._ask_teacher(head, features, targets)
        turned = [
            f._replace(grid=f.grid.flip(2)) if t.mirror and f.grid is not None else f
            for f, t in zip(features, targets, strict=True)
        ]
        grid = join_features(turned, with_grid=True).grid
        assert grid is not None
        scan = head.scan(grid, model.backbone.upload([each.mirror for each in targets]))
        truth = losses.TrueBoxes(*map(stacked, zip(*(each.truth for each in targets), strict=True)))
        exhaustive, jittered = (
            stacked(each.exhaustive for each in targets),
            stacked(each.jittered for each in targets),
        )
        proposals, objectness = head.proposals(scan, _PROPOSALS)
        labelled = torch.cat([proposals, jittered], dim=1)
        logits = head.name_logits(scan, torch.cat([labelled, seen[0]], dim=1) if seen else labelled)
        found, base = {}, len(self._positions)
        if any(has_boxes := [each.has_boxes for each in targets]):
            rough = torch.cat(
                [losses.nearest_to_objects(proposals, truth, _REFINED_PROPOSALS), jittered], dim=1
            )
            # Where some category was not looked for, any place may hold an object.
            background = exhaustive.all(dim=1).float()
            refined, quality = head.refiner(scan.hidden, scan.directions, rough)
            by_image = {
                "proposals": losses.proposal_loss(scan.boxes, scan.logits, truth, background),
                "refinement": losses.refinement_loss(rough, refined, quality, truth),
                "names": losses.name_loss(labelled, logits[:, : labelled.shape[1], :base], truth, exhaustive),
            }
            found = {name: summed(values, has_boxes) for name, values in by_image.items()}
        if any(captioned := [each.mentioned is not None for each in targets]):
            nothing = torch.zeros(len(self._categories), dtype=torch.bool)
            mentioned = stacked(nothing if each.mentioned is None else each.mentioned for each in targets)
            # Captions leave much out. For a base name, boxes say better what is absent.
            usable = torch.cat(
                [mentioned[:, :base] & ~exhaustive, torch.ones_like(mentioned[:, base:])], dim=1
            )
            by_caption = losses.mention_loss(logits[:, : proposals.shape[1]], objectness, mentioned, usable)
            found["mentions"] = summed(by_caption, captioned)
        if seen:
            found["teacher"] = Loss(
                losses.teacher_loss(logits[:, labelled.shape[1] :], seen[1]).sum(), len(targets)
            )
        return found

    def _ask_teacher(
        self, head: BoxHead, features: list[ImageFeatures], targets: list[BoxTargets]
    ) -> tuple[Tensor, Tensor] | None:
        # It waits until the head proposes objects.
        if self._teacher is None or targets[0].step < self.config.teacher_start * self.run.info.plan.steps:
            return None
        images = [
            TeacherInput(each.path, each.pixels, own.grid, _mirrored_if(each.truth.boxes[:-1], each.mirror))
            for own, each in zip(features, targets, strict=True)
            if own.grid is not None
        ]
        boxes, logits = self._teacher.look(head, images)
        return torch.stack(
            [_mirrored_if(own, each.mirror) for own, each in zip(boxes, targets, strict=True)]
        ), logits


def _mirrored_if(boxes: Tensor, mirror: bool) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([1 - x2, y1, 1 - x1, y2], dim=-1) if mirror else boxes


TASK = BoxTask
