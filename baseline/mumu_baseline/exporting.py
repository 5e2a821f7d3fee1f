"""Writing a run as a package that works offline and without MUMU."""

import importlib.metadata
import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file

from mumu_baseline import runtime
from mumu_baseline.assembly import load_trained
from mumu_baseline.config import changed
from mumu_baseline.runs import Run, load_run
from mumu_baseline.runtime.model import TAG_HEAD_FILE
from mumu_baseline.runtime.settings import SETTINGS_FILE, Options, Settings, read_settings
from mumu_ingestion import Profile
from mumu_scoring import text_rules
from mumu_scoring.common.atomic import atomic_folder, write_text
from mumu_scoring.common.project_files import project_file
from mumu_scoring.version import __version__

RUNTIME_NAME = "unified_runtime"
MODEL_FOLDER = "model"
PACKAGE_MARKER = f"{RUNTIME_NAME}/predictor.py"
_REQUIREMENTS = (
    "msgspec",
    "numpy",
    "pillow",
    "pyyaml",
    "regex",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
)


def export_package(
    run_folder: Path | str, out_folder: Path | str, *, changes: dict[str, Any] | None = None
) -> Path:
    """Write a submission folder without predictions. `changes` apply to the config's `predict` section."""
    run = load_run(run_folder)
    write_package(run, changed(run.config.predict, changes or {}, "The predict options"), Path(out_folder))
    return Path(out_folder)


def write_package(run: Run, options: Options, out: Path) -> None:
    with atomic_folder(out, replaces_marker=PACKAGE_MARKER) as folder:
        _write_model(run, options, folder / MODEL_FOLDER)
        unwanted = shutil.ignore_patterns("__pycache__")
        shutil.copytree(
            Path(runtime.__file__).parent,
            folder / RUNTIME_NAME,
            ignore=unwanted,
            copy_function=shutil.copyfile,
        )
        shutil.copyfile(text_rules.__file__, folder / RUNTIME_NAME / "text_rules.py")
        shutil.copyfile(project_file("baseline/inference.py"), folder / "inference.py")
        # A local version such as +cpu exists only on one index.
        pins = (f"{name}=={importlib.metadata.version(name).partition('+')[0]}\n" for name in _REQUIREMENTS)
        write_text(folder / "requirements.txt", "".join(pins))
        write_readme(folder, run, None)


def _write_model(run: Run, options: Options, folder: Path) -> None:
    assembly = load_trained(run)
    network = assembly.model.backbone.network
    # float16 keeps more digits of the merged weights than bfloat16, but has less range.
    fits = all(value.abs().max() <= torch.finfo(torch.float16).max for value in network.parameters())
    network.to(torch.float16 if fits else torch.bfloat16).save_pretrained(folder)
    assembly.processor.save_pretrained(folder)
    head = {name: value.half() for name, value in assembly.model.tag_head.state_dict().items()}
    save_file(head, folder / TAG_HEAD_FILE)
    settings = msgspec.structs.replace(assembly.settings, predict=options)
    (folder / SETTINGS_FILE).write_bytes(msgspec.yaml.encode(settings))


def _training_note(run: Run) -> str:
    plan = run.info.plan
    if not plan.steps:
        return "It was not fine-tuned."
    rank = run.config.train.lora.rank
    how = f"with one LoRA of rank {rank}, which is merged into the weights" if rank else "without adapters"
    data = " Its training data was generated, so it knows nothing of photos." if run.info.generated else ""
    return f"It was trained for {plan.steps:,} steps of {plan.images_per_step} images {how}.{data}"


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


def write_readme(folder: Path, run: Run, profile: Profile | None) -> None:
    settings = read_settings(folder / MODEL_FOLDER / SETTINGS_FILE)
    text = f"""# MUMU submission

One model, based on {run.model_name}, tags an image, detects objects and writes a caption.
A tagging head and the language model read the features of one image encoder.
{_training_note(run)}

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
