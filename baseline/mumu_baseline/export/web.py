"""The page that runs an exported model in a browser. The rules reach it as graphs and data."""

import logging
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Any

import onnx
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mumu_baseline.export.graphs import WEIGHTS_FILE
from mumu_baseline.export.page_graphs import resize_graph, search_graph, tags_graph
from mumu_baseline.runs import MODEL_FOLDER
from mumu_baseline.runtime.english import mentions, word_forms, words
from mumu_baseline.runtime.models import EncoderModel, UnifiedModel
from mumu_baseline.runtime.onnx_model import DECODER_FILE, NEXT, image_graph_file
from mumu_baseline.runtime.postprocessing import fallback_caption
from mumu_baseline.runtime.vocabulary import listed_names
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
_WASM_FILE = "ort-wasm-simd-threaded.wasm"
_VERSION = "1.31.1"
_SHA256 = "bdccdb9fbb9ab537247c0c734e9b1d2b1b338b4f2a09faa58f0dc1cfa27c312c"
_PACK = ("pack", f"onnxruntime-web@{_VERSION}")
_TIMEOUT_S = 600
# Some servers give .mjs a type that browsers refuse to run.
_FILES = {"ort.wasm.bundle.min.mjs": "ort.js", _WASM_FILE: _WASM_FILE}


def check_web_support(model: UnifiedModel) -> None:
    """The page has only the part of the predictor that the mobile and owlvit configs use."""
    if not isinstance(model, EncoderModel):
        raise MumuError(
            "--web needs a run on an image encoder or a detector, as with --config mobile or owlvit. "
            f"This one is of the {model.family} family. Export it without --web."
        )
    options = model.settings.predict
    needed = {
        "flip=false": options.flip,
        "describe_for_cues=false": options.describe_for_cues,
        "agreement_weight=0": options.agreement_weight and options.beams > 1,
        "boxes=head": model.settings.box_source in ("generated", "fused"),
    }
    if changes := [f"--set predict.{change}" for change, is_needed in needed.items() if is_needed]:
        raise MumuError(f"The page cannot predict with these options. Add {' '.join(changes)}.")


def write_page(model: UnifiedModel, runtime_archive: Path, folder: Path) -> None:
    """Add the page to a folder that holds the exported model."""
    web = shutil.copytree(_SOURCE, folder / WEB_FOLDER, copy_function=shutil.copyfile)
    (web / PAGE_FILE).rename(folder / PAGE_FILE)
    with tarfile.open(runtime_archive, "r|gz") as members:
        for member in members:
            name = _FILES.get(member.name.removeprefix("package/dist/"))
            if name and (content := members.extractfile(member)):
                (web / name).write_bytes(content.read())
    settings = model.settings
    graphs = {"resize": resize_graph(settings.architecture), "tags": tags_graph(settings)}
    if settings.generates_captions:
        limit = min(settings.predict.caption_tokens, model.max_new_tokens)
        graphs["search"] = search_graph(model.tokens, settings.predict, limit)
    for name, graph in graphs.items():
        onnx.save(graph, web / f"{name}.onnx")
    paths = {
        "runtime": _WASM_FILE,
        **{name: f"{name}.onnx" for name in graphs},
        "image": f"../{MODEL_FOLDER}/{image_graph_file(settings.architecture.image_size)}",
        "decoder": f"../{MODEL_FOLDER}/{DECODER_FILE}",
        "weights": f"../{MODEL_FOLDER}/{WEIGHTS_FILE}",
    }
    files = {name: {"path": path, "size": (web / path).stat().st_size} for name, path in paths.items()}
    write_json(web / "settings.json", {"files": files, **_page_settings(model)})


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
    settings, tokens = model.settings, model.tokens
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def token_bytes(token: int) -> list[int]:
        return [byte_of[letter] for letter in tokens.tokenizer.convert_ids_to_tokens(token)]

    classes = settings.box_head.classes if settings.box_head and settings.box_source else ()
    return {
        "classes": list(map(listed_names(settings).get, classes))
        if settings.predict.only_listed
        else classes,
        "tags": [
            {"namespace": namespace, "label": label, "cue": cue_pattern(label)}
            for namespace, labels in settings.tags.items()
            for label in labels
        ],
        "namespaces": list(settings.tags),
        "next": NEXT,
        "text": {
            "prompt": model.template[2],
            "beams": settings.predict.beams,
            "fallback": fallback_caption(settings.limits),
            "end": tokens.end,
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
