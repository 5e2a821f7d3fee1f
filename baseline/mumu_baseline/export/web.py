"""The page that runs an exported model in a browser. Thresholds, classes and limits reach it as data."""

import logging
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Any

import onnx
from PIL import Image
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mumu_baseline.export.graphs import WEIGHTS_FILE
from mumu_baseline.export.tracing import OPSET
from mumu_baseline.runs import MODEL_FOLDER
from mumu_baseline.runtime.constraints import NO_REPEAT_NGRAM_SIZE
from mumu_baseline.runtime.english import mentions, word_forms, words
from mumu_baseline.runtime.models import EncoderModel, UnifiedModel
from mumu_baseline.runtime.onnx_model import DECODER_FILE, NEXT, image_graph_file
from mumu_baseline.runtime.postprocessing import Postprocessor, fallback_caption
from mumu_baseline.runtime.settings import Architecture
from mumu_scoring.common.atomic import scratch_folder, write_json
from mumu_scoring.common.cache import cache_entry
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.plurals import number_forms
from mumu_scoring.common.project_files import cache_folder

logger = logging.getLogger(__name__)

PAGE_FILE = "index.html"
WEB_FOLDER = "web"

_SOURCE = Path(__file__).with_name("page")
_RESIZE_FILE, _WASM_FILE = "resize.onnx", "ort-wasm-simd-threaded.wasm"
_VERSION = "1.31.1"
_SHA256 = "bdccdb9fbb9ab537247c0c734e9b1d2b1b338b4f2a09faa58f0dc1cfa27c312c"
_PACK = ("pack", f"onnxruntime-web@{_VERSION}")
_TIMEOUT_S = 600
# Some servers give .mjs a type that browsers refuse to run.
_FILES = {"ort.wasm.bundle.min.mjs": "ort.js", _WASM_FILE: _WASM_FILE}


def check_web_support(model: UnifiedModel) -> None:
    """The page has only the part of the predictor that the mobile config uses."""
    if not isinstance(model, EncoderModel):
        raise MumuError(
            "--web needs a run on a plain image encoder, as with --config mobile. "
            f"This one is of the {model.family} family. Export it without --web."
        )
    supported, options = {"beams": 1, "flip": False, "describe_for_cues": False}, model.settings.predict
    if changes := [
        f"--set predict.{key}={value}" for key, value in supported.items() if getattr(options, key) != value
    ]:
        raise MumuError(f"The page makes one greedy pass over a photo. Add {' '.join(changes).lower()}.")


def write_page(model: UnifiedModel, runtime_archive: Path, folder: Path) -> None:
    """Add the page to a folder that holds the exported model."""
    web = shutil.copytree(_SOURCE, folder / WEB_FOLDER, copy_function=shutil.copyfile)
    (web / PAGE_FILE).rename(folder / PAGE_FILE)
    with tarfile.open(runtime_archive, "r|gz") as members:
        for member in members:
            name = _FILES.get(member.name.removeprefix("package/dist/"))
            if name and (content := members.extractfile(member)):
                (web / name).write_bytes(content.read())
    onnx.save(_resize_graph(model.settings.architecture), web / _RESIZE_FILE)
    paths = {
        "runtime": _WASM_FILE,
        "resize": _RESIZE_FILE,
        "image": f"../{MODEL_FOLDER}/{image_graph_file(model.settings.architecture.image_size)}",
        "decoder": f"../{MODEL_FOLDER}/{DECODER_FILE}",
        "weights": f"../{MODEL_FOLDER}/{WEIGHTS_FILE}",
    }
    files = {name: {"path": path, "size": (web / path).stat().st_size} for name, path in paths.items()}
    write_json(web / "settings.json", {"files": files, **_page_settings(model)})


def _resize_graph(architecture: Architecture) -> onnx.ModelProto:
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


def _page_settings(model: Any) -> dict[str, Any]:
    settings, tokens, postprocessor = model.settings, model.tokens, Postprocessor(model.settings)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def token_bytes(token: int) -> list[int]:
        return [byte_of[letter] for letter in tokens.tokenizer.convert_ids_to_tokens(token)]

    def tag_rule(namespace: str, label: str) -> dict[str, Any]:
        name = f"{namespace}:{label}"
        thresholds = [postprocessor.threshold(name, is_named=is_named) for is_named in (False, True)]
        cue, conflicts = cue_pattern(label), postprocessor.conflicts(name)
        return {"name": name, "label": label, "cue": cue, "thresholds": thresholds, "conflicts": conflicts}

    max_tokens = min(settings.predict.caption_tokens, model.max_new_tokens)
    return {
        "classes": settings.box_head.classes if settings.box_head else [],
        "tags": {key: [tag_rule(key, label) for label in labels] for key, labels in settings.tags.items()},
        "text": {
            "prompt": model.template[2],
            "max_tokens": max_tokens if settings.generates_captions else 0,
            "fallback": fallback_caption(settings.limits),
            "end": tokens.end,
            "repeated_ngram": NO_REPEAT_NGRAM_SIZE,
            "next": NEXT,
            "bytes": [
                token_bytes(token) if is_text else None for token, is_text in enumerate(tokens.is_text)
            ],
        },
    }


def web_runtime_archive() -> Path:
    """The npm package, from the cache, so that a finished page loads nothing from another host."""
    with cache_entry(cache_folder() / "web" / f"onnxruntime-web-{_VERSION}.tgz") as archive:
        try:
            if not archive.is_file() or file_digest(archive) != _SHA256:
                _download(archive)
        except (OSError, subprocess.SubprocessError, MumuError) as error:
            raise MumuError(
                f"The page needs onnxruntime-web {_VERSION}, which could not be downloaded: {error}\n"
                f"Run `npm {' '.join(_PACK)}` on any machine, and put the file at {archive}."
            ) from error
    return archive


def _download(archive: Path) -> None:
    if not (npm := shutil.which("npm")):
        raise MumuError("`npm` is not installed. It comes with Node.js.")
    logger.info("Downloading onnxruntime-web %s (35 MB) into %s.", _VERSION, archive.parent)
    with scratch_folder(archive) as scratch:
        command = [npm, *_PACK, "--loglevel=error", "--fetch-retries=0"]
        done = subprocess.run(
            command, cwd=scratch, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S
        )
        if done.returncode:
            raise MumuError(" ".join(done.stderr.split())[:300])
        if file_digest(scratch / archive.name) != _SHA256:
            raise MumuError(f"the SHA-256 of what npm gave is not {_SHA256}.")
        (scratch / archive.name).replace(archive)
