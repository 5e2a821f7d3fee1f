"""The one prediction loop, for inference.py, packing, validation and evaluation, in torch and in ONNX."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ImageOps

from .english import noun_phrases
from .generation import BoxRequest, Request, ScoredBox, TextRequest
from .images import ImageGeometry, ImageSource, UnreadableImageError, load_image, to_pixels
from .postprocessing import Postprocessor, RawOutput, ViewBoxes
from .settings import GRAPHS_FILE, Settings

_READING_THREADS = 4
_DESCRIPTION_TOKENS = 128
_GFLOPS_PROMPT_TOKENS = 8


class ImageInput(NamedTuple):
    """With labels at hand, the tasks that they cannot score are turned off."""

    source: ImageSource
    wants_boxes: bool = True
    wants_caption: bool = True
    size: tuple[int, int] | None = None
    """The width and height that boxes refer to, if not the file's own."""


class _Loaded(NamedTuple):
    image: ImageInput
    geometry: ImageGeometry
    views: list[Any]
    """The image, and its flipped copy if the options ask for it: pixels, or cached features."""


def load_model(folder: Path, settings: Settings, device: Any = None) -> Any:
    """Load a checkpoint for inference, in torch or in ONNX Runtime. Only that library is imported."""
    if (folder / GRAPHS_FILE).is_file():
        from .onnx_model import OnnxModel

        return OnnxModel(folder, settings)
    from .models import MODELS

    return MODELS[settings.architecture.family].load(folder, settings).for_inference(device)


class Predictor:
    def __init__(self, model: Any, settings: Settings | None = None, cache: Any = None) -> None:
        """`model` is a `UnifiedModel` or an `OnnxModel`. `cache` is a `FeatureCache`."""
        self.model = model
        self.settings: Settings = settings or model.settings
        self.options = self.settings.predict
        self.cache = None if self.options.flip else cache
        self.postprocess = Postprocessor(self.settings)
        listed = (self.postprocess.vocabulary.display_name(c.name) for c in self.options.categories)
        self._listed_phrases = list(dict.fromkeys(listed))

    def predict(self, image_path: ImageSource) -> dict[str, Any]:
        """Tags, detections and a caption. Boxes refer to the pixel grid as stored."""
        return self.predict_batch([image_path])[0]

    def predict_batch(self, image_paths: Sequence[ImageSource]) -> list[dict[str, Any]]:
        results = []
        for output in self.run(list(map(ImageInput, image_paths))):
            if isinstance(output, UnreadableImageError):
                raise output
            results.append(self.postprocess(output))
        return results

    def run(self, images: Sequence[ImageInput]) -> Iterator[RawOutput | UnreadableImageError]:
        """Yield each image's raw output in turn, or why it cannot be read."""
        size = self.options.batch_size
        with ThreadPoolExecutor(_READING_THREADS) as pool:
            ahead = pool.map(self._load, images[:size])
            for end in range(size, len(images) + size, size):
                # The next batch is read while the model works on this one.
                batch, ahead = list(ahead), pool.map(self._load, images[end : end + size])
                readable = [loaded for loaded in batch if isinstance(loaded, _Loaded)]
                with self.model.inference_mode():
                    outputs = iter(self._run_batch(readable) if readable else ())
                yield from (next(outputs) if isinstance(loaded, _Loaded) else loaded for loaded in batch)

    def forward_224(self) -> Any:
        """The pass that GFLOPs are counted on: 224x224 pixels, the heads, an eight-token prompt and one step.

        An encoder that cannot take 224 pixels gets the next larger size that it can.
        """
        model, size = self.model, self.settings.architecture.gflops_size
        with model.inference_mode():
            features = model.encode(np.full((1, 3, size, size), 100, np.uint8))
            model.predict_tags(features)
            if self.settings.box_head:
                model.predict_boxes(features)
            prompt = (model.tokens.encode(model.prompts.detect or "a") * 8)[:_GFLOPS_PROMPT_TOKENS]
            return model.start_decoding(model.prefill(features), [prompt]).logits

    def needs_grid(self, image: ImageInput) -> bool:
        reads_objects = self.model.is_detector and (image.wants_caption or self.options.describe_for_cues)
        return (image.wants_boxes or reads_objects) and self.settings.box_head is not None

    def _load(self, image: ImageInput) -> _Loaded | UnreadableImageError:
        architecture, flips = self.settings.architecture, image.wants_boxes and self.options.flip
        if self.cache and (cached := self.cache.read(image.source, None, self.needs_grid(image))):
            return _Loaded(image, cached[1], [cached[0]])
        try:
            upright, geometry = load_image(image.source, architecture.image_size)
        except UnreadableImageError as error:
            return error
        views = [upright, ImageOps.mirror(upright)] if flips else [upright]
        return _Loaded(image, geometry, [to_pixels(view, architecture) for view in views])

    def _encode(self, batch: Sequence[_Loaded]) -> list[list[Any]]:
        """The features of each view of each image."""
        if self.cache:
            return [
                [self.cache.features(self.model, view, image.source, None, geometry, self.needs_grid(image))]
                for image, geometry, (view,) in batch
            ]
        features = iter(self.model.encode(np.stack([view for loaded in batch for view in loaded.views])))
        return [[next(features) for _ in loaded.views] for loaded in batch]

    def _run_batch(self, batch: Sequence[_Loaded]) -> list[RawOutput]:
        features, source = self._encode(batch), self.settings.box_source
        outputs = []
        tags = self.model.predict_tags([views[0] for views in features])
        for (image, geometry, views), probabilities in zip(batch, tags, strict=True):
            geometry = ImageGeometry(*image.size, geometry.orientation) if image.size else geometry
            outputs.append(
                RawOutput(geometry, dict(zip(self.settings.tag_names, probabilities, strict=True)))
            )
            if image.wants_boxes and source:
                outputs[-1].views = [ViewBoxes() for _ in views]
        if source in ("head", "fused"):
            self._run_box_head(features, outputs)
        self._generate([loaded.image for loaded in batch], features, outputs)
        return outputs

    def _run_box_head(self, features: list[list[Any]], outputs: list[RawOutput]) -> None:
        assert self.settings.box_head is not None
        classes = self.settings.box_head.classes
        keys = [(row, view) for row, output in enumerate(outputs) for view in range(len(output.views))]
        predicted = self.model.predict_boxes([features[row][view] for row, view in keys])
        for (row, view), columns in zip(keys, predicted, strict=True):
            outputs[row].views[view].head = [
                ScoredBox(classes[index], score, tuple(box))
                for box, score, index in zip(*columns, strict=True)
                if score > 0
            ]

    def _generate(
        self, images: list[ImageInput], features: list[list[Any]], outputs: list[RawOutput]
    ) -> None:
        options, prompts = self.options, self.model.prompts
        prefills: dict[tuple[int, int], Any] = {}

        def answer(jobs: list[tuple[int, int, Request]]) -> None:
            """Each job is the row of an image, one of its views, and a request."""
            if new := list(
                dict.fromkeys((row, view) for row, view, _ in jobs if (row, view) not in prefills)
            ):
                prefills.update(zip(new, self.model.prefill([features[r][v] for r, v in new]), strict=True))
            answers = self.model.generate([prefills[job[:2]] for job in jobs], [job[2] for job in jobs])
            for (row, view, request), generated in zip(jobs, answers, strict=True):
                if request is caption:
                    outputs[row].captions = generated
                elif request is description:
                    outputs[row].description = generated[0].text
                else:
                    outputs[row].views[view].generated += generated

        def box_jobs(row: int, requests: list[BoxRequest]) -> list[tuple[int, int, Request]]:
            return [(row, view, request) for request in requests for view in range(len(outputs[row].views))]

        caption = TextRequest(
            prompts.caption, options.caption_tokens, options.beams, options.no_repeat_ngram, options.consensus
        )
        description = TextRequest(prompts.describe, _DESCRIPTION_TOKENS)
        box_requests, grounds_caption = [], False
        if self.settings.box_source in ("generated", "fused"):
            box_requests = [self._box_request(prompts.detect)] if options.detect else []
            box_requests += self._grounding_requests(self._listed_phrases)
            grounds_caption = options.ground_caption

        jobs: list[tuple[int, int, Request]] = []
        for row, image in enumerate(images):
            if self.settings.generates_captions:
                if image.wants_caption or (image.wants_boxes and grounds_caption):
                    jobs.append((row, 0, caption))
                if options.describe_for_cues and options.tag_cues != "none":
                    jobs.append((row, 0, description))
            jobs += box_jobs(row, box_requests)
        answer(jobs)
        # Grounding the caption has to wait for the caption.
        if grounds_caption:
            phrases = {
                row: noun_phrases(out.captions[0].text) for row, out in enumerate(outputs) if out.captions
            }
            answer([job for row in phrases for job in box_jobs(row, self._grounding_requests(phrases[row]))])

    def _box_request(self, prompt: str, phrases: tuple[str, ...] | None = None) -> BoxRequest:
        options = self.options
        return BoxRequest(prompt, options.box_tokens, options.constrained, options.stop_probability, phrases)

    def _grounding_requests(self, phrases: list[str]) -> list[BoxRequest]:
        size = self.options.phrases_per_prompt
        groups = (tuple(phrases[start : start + size]) for start in range(0, len(phrases), size))
        return [
            self._box_request(self.model.prompts.ground.format(", ".join(group)), group) for group in groups
        ]
