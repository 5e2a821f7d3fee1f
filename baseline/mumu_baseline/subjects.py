"""From labelled images to predictions, for validation and for experiments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mumu_baseline.features import FeatureCache, read_features, write_features
from mumu_baseline.runtime.asking import View
from mumu_baseline.runtime.images import Frame, open_upright, to_pixels
from mumu_baseline.runtime.pipeline import Pipeline, Subject
from mumu_scoring.predictions import Prediction
from mumu_scoring.split import Record


def as_prediction(image_id: str, result: Mapping[str, Any]) -> Prediction:
    return msgspec.convert({"image_id": image_id, **result}, Prediction)


@dataclass
class LabelledImage:
    """Keeps its views, so that pipelines with the same weights share the model's answers."""

    record: Record
    path: Path
    cache: FeatureCache | None
    _views: dict[bool, tuple[View, Frame]] = field(default_factory=dict)

    def subject(self, pipeline: Pipeline) -> Subject:
        """A subject that wants only what the labels can score."""
        record = self.record
        view, stored = self._view(pipeline, flip=False)
        wants_boxes = record.objects is not None
        mirror = self._view(pipeline, flip=True)[0] if pipeline.options.flip and wants_boxes else None
        tagged = tuple(f"{space}:" for space, labels in (record.tags or {}).items() if labels is not None)
        cued = any(
            pipeline.takes_cue(name) for name in pipeline.settings.tag_names if name.startswith(tagged)
        )
        frame = Frame(record.width, record.height, stored.orientation)
        return Subject(frame, view, mirror, wants_boxes, wants_caption=bool(record.captions) or cued)

    def _view(self, pipeline: Pipeline, *, flip: bool) -> tuple[View, Frame]:
        if flip not in self._views:
            entry = self.cache.entry(self.path, "flip" if flip else None) if self.cache else None
            if (found := read_features(entry)) is None:
                image, frame = open_upright(self.path)
                pixels = to_pixels(image, pipeline.settings.architecture)[None]
                found = pipeline.encode(pixels.flip(-1) if flip else pixels)[0], frame
                if entry is not None:
                    write_features(entry, *found)
            self._views[flip] = View(found[0].to(pipeline.model.backbone.device)), found[1]
        return self._views[flip]
