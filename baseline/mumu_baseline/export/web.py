"""The page that runs an exported model in a browser. What the pipeline knows reaches it as data."""

import shutil
from pathlib import Path
from typing import Any

import onnx
from PIL import Image
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mumu_baseline.export.tracing import OPSET
from mumu_baseline.export.web_runtime import unpack_web_runtime
from mumu_baseline.export.weights import WEIGHTS_FILE
from mumu_baseline.runtime.backbones.encoder import EncoderBackbone
from mumu_baseline.runtime.generation.constraints import REPEATED_NGRAM
from mumu_baseline.runtime.onnx.backbone import NEXT, WRITER_FILE
from mumu_baseline.runtime.onnx.model import image_file
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.runtime.settings import Architecture
from mumu_baseline.runtime.text.english import mentions, word_forms, words
from mumu_baseline.submission.exporting import MODEL_FOLDER
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.plurals import number_forms

PAGE_FILE = "index.html"
WEB_FOLDER = "web"

_SOURCE = Path(__file__).with_name("page")
_RESIZE_FILE = "resize.onnx"


def check_fits_page(pipeline: Pipeline) -> None:
    """The page has only the part of the pipeline that the mobile config uses."""
    options = pipeline.options
    if not isinstance(pipeline.model.backbone, EncoderBackbone):
        raise MumuError(
            "--web needs a run on a plain image encoder, as with --config mobile. "
            f"This one is of the {pipeline.settings.architecture.family} family. Export it without --web."
        )
    plain = {"beams": 1, "flip": False, "describe_for_cues": False}
    if changes := [
        f"--set predict.{key}={value}" for key, value in plain.items() if getattr(options, key) != value
    ]:
        raise MumuError(f"The page makes one greedy pass over a photo. Add {' '.join(changes).lower()}.")


def write_page(pipeline: Pipeline, web_runtime: Path, folder: Path) -> None:
    web = shutil.copytree(_SOURCE, folder / WEB_FOLDER, copy_function=shutil.copyfile)
    (web / PAGE_FILE).rename(folder / PAGE_FILE)
    unpack_web_runtime(web_runtime, web)
    onnx.save(_resizing(pipeline.settings.architecture), web / _RESIZE_FILE)
    write_json(web / "settings.json", _settings(pipeline))


def _resizing(architecture: Architecture) -> onnx.ModelProto:
    """From a canvas's pixels to the model's, as Pillow resizes: across and then down, rounding each time.

    Browsers have filters of their own, which would change the results.
    """
    size, mode = (
        architecture.image_size,
        "linear" if architecture.resample == Image.Resampling.BILINEAR else "cubic",
    )
    options = f'mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1'
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : {OPSET}]>
        resize (uint8[1, height, width, 4] photo) => (uint8[1, 3, {size}, {size}] pixels)
        <int64[1] first = {{0}}, int64[1] last = {{3}}, int64[1] side = {{{size}}},
         int64[4] square = {{1, 3, {size}, {size}}}, float black = {{0}}, float white = {{255}}> {{
            colours = Slice(photo, first, last, last)
            planes = Transpose <perm = [0, 3, 1, 2]> (colours)
            values = Cast <to = 1> (planes)
            outer = Shape <end = 3> (values)
            strip = Concat <axis = 0> (outer, side)
            across = Resize <{options}> (values, "", "", strip)
            across_rounded = Round(across)
            across_clipped = Clip(across_rounded, black, white)
            down = Resize <{options}> (across_clipped, "", "", square)
            down_rounded = Round(down)
            down_clipped = Clip(down_rounded, black, white)
            pixels = Cast <to = 2> (down_clipped)
        }}""")


def cue_pattern(label: str) -> str:
    """A regular expression for the captions that name a tag, with every form that `mentions` accepts."""
    choices = []
    for word in words(label.replace("_", " ").replace("-", " ")):
        forms = {form for stem in word_forms(word) for form in number_forms(stem)} | {word}
        spelled = (
            form if form.isalpha() else "".join(f"\\u{ord(c):04x}" for c in form)
            for form in forms
            if mentions(form, word)
        )
        choices.append(f"(?:{'|'.join(sorted(spelled))})")
    return r"(?<!\p{L}['’]?)" + r"[\s\-]+".join(choices) + r"(?!['’]?\p{L})"


def _settings(pipeline: Pipeline) -> dict[str, Any]:
    settings, backbone = pipeline.settings, pipeline.model.backbone
    tokens, byte_of = backbone.tokens, {letter: byte for byte, letter in bytes_to_unicode().items()}

    def piece(token: int) -> list[int]:
        return [byte_of[letter] for letter in tokens.tokenizer.convert_ids_to_tokens(token)]

    def rule(namespace: str, label: str) -> dict[str, Any]:
        name = f"{namespace}:{label}"
        thresholds = [pipeline.threshold(name, is_named=is_named) for is_named in (False, True)]
        cue, rivals = cue_pattern(label), pipeline.rivals(name)
        return {"name": name, "label": label, "cue": cue, "thresholds": thresholds, "rivals": rivals}

    graphs = {"image": image_file(settings.architecture.image_size), "writer": WRITER_FILE}
    return {
        "graphs": {"resize": _RESIZE_FILE}
        | {name: f"../{MODEL_FOLDER}/{file}" for name, file in graphs.items()},
        "weights": WEIGHTS_FILE,
        "heads": {name: list(head.names(settings)) for name, head in pipeline.model.heads.items()},
        "tags": {space: [rule(space, label) for label in labels] for space, labels in settings.tags.items()},
        "detections": settings.limits.detections,
        "text": {
            "prompt": backbone.turn(tokens.encode(backbone.prompts.caption)),
            "limit": min(pipeline.options.caption_tokens, backbone.longest_answer),
            "end": tokens.end,
            "repeated_ngram": REPEATED_NGRAM,
            "next": NEXT,
            "pieces": [piece(token) if is_text else None for token, is_text in enumerate(tokens.is_text)],
        },
    }
