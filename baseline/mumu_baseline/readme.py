"""A package's README, which organizers read."""

from pathlib import Path

from mumu_baseline.runs import RUNTIME_NAME, Provenance, Stage
from mumu_baseline.runtime.settings import SETTINGS_FILE, Settings
from mumu_ingestion.profiling import Profile
from mumu_scoring.common.atomic import write_text
from mumu_scoring.version import __version__


def _describe_stage(stage: Stage) -> str:
    text = f"{stage.steps:,} steps of {stage.images_per_step} images, "
    text += (
        f"with one LoRA of rank {stage.lora_rank} that is merged into the weights."
        if stage.lora_rank
        else "without LoRA."
    )
    if stage.generated_data:
        text += " The images were generated, and taught it nothing of photos."
    if stage.teacher:
        text += f" What the data lacked was model-labelled, by {stage.teacher}."
    return text


def _describe_training(provenance: Provenance) -> str:
    stages = [text for text in (provenance.description, *map(_describe_stage, provenance.stages)) if text]
    if not stages:
        return "It was not fine-tuned."
    if len(stages) == 1:
        return provenance.description or f"It was trained for {stages[0]}"
    lines = (f"{number}. {text}" for number, text in enumerate(stages, start=1))
    return "It was trained in stages, each from the best weights of the last (`--init`):\n\n" + "\n".join(
        lines
    )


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


def write_readme(folder: Path, settings: Settings, provenance: Provenance, profile: Profile | None) -> None:
    gaps = "" if settings.box_source else " It was never trained to detect, and gives no boxes."
    gaps += (
        "" if settings.generates_captions else " It was never trained to caption, and gives a placeholder."
    )
    text = f"""# MUMU submission

One model, based on {settings.base_model}, tags an image, detects objects and writes a caption.
Its heads and its language model read the features of one image encoder.
{settings.tag_coverage}{gaps}

{_describe_training(provenance)}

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
