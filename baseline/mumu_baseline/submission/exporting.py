"""Writing a run as a package that works offline and without MUMU."""

import importlib.metadata
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file

from mumu_baseline import runtime
from mumu_baseline.assembly import Assembly, load_trained
from mumu_baseline.config import changed_options
from mumu_baseline.runs import TRAINING_FILE, Run, load_run
from mumu_baseline.runtime import backbones, heads
from mumu_baseline.runtime.model import head_file
from mumu_baseline.runtime.settings import SETTINGS_FILE, PredictOptions, Settings, read_settings
from mumu_ingestion import Profile
from mumu_scoring import text_rules
from mumu_scoring.common import plurals
from mumu_scoring.common.atomic import write_text
from mumu_scoring.common.files import walk_files
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.common.project_files import project_file
from mumu_scoring.version import __version__

RUNTIME_NAME = "unified_runtime"
MODEL_FOLDER = "model"
PACKAGE_MARKER = f"{RUNTIME_NAME}/predictor.py"
_REQUIREMENTS = (
    "lemminflect",
    "msgspec",
    "numpy",
    "pillow",
    "pillow-heif",
    "pyyaml",
    "regex",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
)


# What the first release wrote, beside the code of its runtime.
_FIRST_FILES = re.compile(
    r"README\.md|inference\.py|predictions\.json|requirements\.txt|model/(config\.yaml|chat_template\.jinja"
    r"|(model|tag_head)\.safetensors|(generation_|processor_|tokenizer_)?config\.json|tokenizer\.json)"
    rf"|{RUNTIME_NAME}/(__init__|asking|backbone|boxes|captions|chat|decoding|english|florence|images|int8|model"
    r"|onednn|pipeline|predictor|settings|tag_head|text_rules|tokens|vocabulary|writers)\.py"
)


def _first_release_files(folder: Path) -> Iterable[str]:
    return filter(_FIRST_FILES.fullmatch, walk_files(folder)) if (folder / PACKAGE_MARKER).is_file() else ()


PACKAGE_FOLDER = FolderKind("submission", _first_release_files)


def export_package(
    run_folder: Path | str, out_folder: Path | str, *, changes: dict[str, Any] | None = None
) -> Path:
    """Write a submission folder without predictions. `changes` apply to the config's `predict` section."""
    run = load_run(run_folder)
    options = changed_options(run.config.predict, changes or {})
    with write_output(out_folder, PACKAGE_FOLDER, [run.folder]) as folder:
        write_package(run, options, folder)
    return Path(out_folder)


def write_package(run: Run, options: PredictOptions, folder: Path) -> None:
    """Fill an empty folder."""
    assembly = load_trained(run, options)
    _write_model(assembly, folder / MODEL_FOLDER)
    for name, source in runtime_files().items():
        (folder / RUNTIME_NAME / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / RUNTIME_NAME / name)
    shutil.copyfile(project_file("baseline/inference.py"), folder / "inference.py")
    write_requirements(
        folder, [*_REQUIREMENTS, *assembly.family.requirements(assembly.model.backbone.network)]
    )
    write_training_config(folder, run, options)
    write_readme(folder, describe_run(run), None)


def write_training_config(folder: Path, run: Run, options: PredictOptions) -> None:
    (folder / TRAINING_FILE).write_bytes(msgspec.yaml.encode(run.portable_config | {"predict": options}))


def write_requirements(folder: Path, needed: Iterable[str]) -> None:
    """Add these packages to the folder's requirements.txt, at their installed versions."""
    path = folder / "requirements.txt"
    # A local version such as +cpu exists only on one index.
    pins = {f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in needed}
    pins.update(path.read_text(encoding="utf-8").splitlines() if path.exists() else ())
    write_text(path, "".join(f"{pin}\n" for pin in sorted(pins)))


def runtime_files() -> dict[str, Path]:
    """The runtime's source, with the backbones and heads that were added through `__path__`."""
    files: dict[str, Path] = {}
    for prefix, package in (("", runtime), ("backbones/", backbones), ("heads/", heads)):
        for folder in map(Path, package.__path__):
            files |= {prefix + name: folder / name for name in walk_files(folder)}
    return files | {
        f"text/{Path(each.__file__ or '').name}": Path(each.__file__ or "") for each in (text_rules, plurals)
    }


def _write_model(assembly: Assembly, folder: Path) -> None:
    network = assembly.model.backbone.network
    # float16 keeps more digits of the merged weights than bfloat16, but has less range.
    fits = all(value.abs().max() <= torch.finfo(torch.float16).max for value in network.parameters())
    network.to(torch.float16 if fits else torch.bfloat16).save_pretrained(folder)
    assembly.processor.save_pretrained(folder)
    for name, head in assembly.model.heads.items():
        save_file(head.half().state_dict(), folder / head_file(name))
    (folder / SETTINGS_FILE).write_bytes(msgspec.yaml.encode(assembly.settings))


def _training_note(run: Run) -> str:
    plan = run.info.plan
    if not plan.steps:
        return "It was not fine-tuned."
    rank = run.config.train.lora.rank
    how = f"with one LoRA of rank {rank}, which is merged into the weights" if rank else "without adapters"
    data = " Its training data was generated, so it knows nothing of photos." if run.info.generated else ""
    return f"It was trained for {plan.steps:,} steps of {plan.images_per_step} images {how}.{data}"


def describe_run(run: Run) -> str:
    return f"""One model, based on {run.model_name}, tags an image, detects objects and writes a caption.
Its heads and its language model read the features of one image encoder.
{_training_note(run)}"""


def _figures(settings: Settings, profile: Profile | None) -> str:
    if profile is None:
        return "Not measured yet. `mumu profile` measures this folder."
    size, precision = settings.architecture.image_size, settings.predict.precision
    return f"""| Figure | Value |
|---|---|
| Parameters | {profile.parameters_m:.3f} M |
| GFLOPs (multiply-accumulates) of `forward_224()` | {profile.gflops_224:.3f} |
| Peak memory for one image, on {profile.device}, in {precision} | {profile.peak_memory_gb:.3f} GB |
| GFLOPs of a whole `predict()`, at {size} pixels | {profile.predict_gflops:.1f} |
| Seconds an image: median, 95th percentile | {profile.latency_median_s:.2f}, {profile.latency_p95_s:.2f} |"""


def write_readme(folder: Path, description: str, profile: Profile | None) -> None:
    settings = read_settings(folder / MODEL_FOLDER / SETTINGS_FILE)
    text = f"""# MUMU submission

{description}

## Run it

```sh
pip install -r requirements.txt
python inference.py photo.jpg
```

```python
from inference import UnifiedPredictor

UnifiedPredictor("model").predict("photo.jpg")
```

It needs no network. `model/{SETTINGS_FILE}` holds the thresholds and the decoding options, and
`{RUNTIME_NAME}/` the code. Boxes are in pixels of the image as stored.

## Measured figures

{_figures(settings, profile)}

Packed by the baseline of MUMU {__version__} (Apache-2.0). The weights keep the licence of their base model.
"""
    write_text(folder / "README.md", text)
