"""Opening the runs, packages and exports of format version 1. No other module knows their layout.

A run held only its learned weights, in best.safetensors, beside the name of its base model. base/ held a
tokenizer or a model from scratch, and inherited.safetensors what --init had merged into the base.
"""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from mumu_baseline.config import as_json
from mumu_baseline.runs import (
    INITIAL_FOLDER,
    MODEL_FOLDER,
    PACKAGE_MARKER,
    RESUME_FILE,
    RUN_FILE,
    RUN_FORMAT,
    RUNTIME_NAME,
    UNRECORDED,
    Provenance,
    Run,
    RunInfo,
    Stage,
    digest_of,
)
from mumu_baseline.runtime.settings import SETTINGS_FILE, SETTINGS_FORMAT, Settings
from mumu_scoring.common.atomic import atomic_file, remove, scratch_folder, swap_folder
from mumu_scoring.common.errors import MumuError, require
from mumu_scoring.common.files import file_digest, walk_files
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.textfiles import check_format_version, convert, read_json, read_text, read_yaml

if TYPE_CHECKING:
    from mumu_baseline.runtime.models import UnifiedModel

WEIGHTS_FILE = "best.safetensors"
_INHERITED_FILE, _BASE_FOLDER = "inherited.safetensors", "base"
_HEAD_RENAMES = {
    "usual_statistics": "statistics_mean",
    "read_statistics": "classify_statistics",
    "centre": "input_mean",
    "spread": "input_std",
    "outline_axes": "pca_basis",
    "text_centre": "text_mean",
    "name_embeddings": "class_embeddings",
    "convolve": "conv",
    "describe": "film",
    "read_likeness": "project_similarity",
    "read": "project_region",
    "read_scene": "project_scene",
}
# The digests of the code in bfb4659's packages, and in 80668e7's packages and exports.
_RELEASED_CODE = (
    "40619623d38fff3094352e38fcf82b8c",
    "b55911d7c8d4901d05a6cb36b0c2c748",
    "ab599682c5fa50c54732c4d7cf23ad77",
)
_FIRST_RELEASE_FILES = re.compile(
    r"README\.md|inference\.py|predictions\.json|requirements\.txt|model/(config\.yaml|chat_template\.jinja"
    r"|(model|tag_head)\.safetensors|(generation_|processor_|tokenizer_)?config\.json|tokenizer\.json)"
    rf"|{RUNTIME_NAME}/(__init__|asking|backbone|boxes|captions|chat|decoding|english|florence|images|int8|model"
    r"|onednn|pipeline|predictor|settings|tag_head|text_rules|tokens|vocabulary|writers)\.py"
)


def first_release_files(folder: Path) -> Iterable[str]:
    """What bfb4659 wrote into a package's folder, which has no inventory."""
    return (
        filter(_FIRST_RELEASE_FILES.fullmatch, walk_files(folder))
        if (folder / PACKAGE_MARKER).is_file()
        else ()
    )


def code_digest(code: Mapping[str, bytes]) -> str:
    """Without the copy of lemminflect that an export carried."""
    return digest_of({name: file_digest(text) for name, text in code.items() if "/lemminflect/" not in name})


def is_released_code(code: Mapping[str, bytes]) -> bool:
    return code_digest(code) in _RELEASED_CODE


def _upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    # bfb4659 had no such option, and its runs keep predicting what they did.
    config["predict"].setdefault("consistent_tags", False)
    for key in ("caption_weight", "caption_phrases"):
        (config.get("heads", {}).get("box") or {}).pop(key, None)
    return config


def upgrade_run_info(stored: dict[str, Any]) -> dict[str, Any]:
    """It keeps its format version, which says where its weights are."""
    with suppress(KeyError, TypeError, AttributeError):  # Reading it names what is damaged.
        plan = stored["plan"]
        _upgrade_config(plan["config"])
        plan["images_digest"] = UNRECORDED
        if stored.get("init"):
            plan["init_digest"] = UNRECORDED
        if stored.get("teacher"):
            plan["data_digest"] = plan["validation_digest"] = plan["teacher_digest"] = UNRECORDED
        stored["splits"] = [path for path in (stored["data"], *stored.get("more_data", ())) if path]
    return stored


def _upgrade_settings(stored: dict[str, Any]) -> dict[str, Any]:
    box, source = stored.pop("heads", {}).get("box"), stored.pop("box_source", "generated")
    stored |= {"format_version": SETTINGS_FORMAT, "validated_box_source": source}
    if stored["architecture"]["family"] == "encoder":  # It has no location tokens.
        stored |= {"generates_boxes": False, "validated_box_source": None}
    if box:
        stored["box_head"] = {key.replace("names", "classes"): value for key, value in box.items()}
    return stored


def _upgrade_weights(weights: Mapping[str, Any]) -> dict[str, Any]:
    def upgrade(name: str) -> str:
        if name.startswith(("backbone.", "network.")):
            return name.removeprefix("backbone.")
        return ".".join(_HEAD_RENAMES.get(part, part) for part in name.split("."))

    return {upgrade(name): value for name, value in weights.items()}


def _without_untrained_head(settings: Settings) -> Settings:
    """A head that never saw a box gave random ones."""
    if settings.box_head is None or settings.box_head.base_classes or settings.predict.boxes != "auto":
        return settings
    return msgspec.structs.replace(settings, box_head=None, generates_boxes=False, validated_box_source=None)


def convert_package(package: Path, out: Path) -> None:
    """Write the checkpoint of a package or an export into `out`."""
    shutil.copytree(package / MODEL_FOLDER, out, dirs_exist_ok=True, copy_function=shutil.copyfile)
    settings = _without_untrained_head(_package_settings(package))
    (out / SETTINGS_FILE).write_bytes(msgspec.yaml.encode(settings))
    for file in out.glob("*_head.safetensors"):
        safetensors = require("safetensors.numpy", "baseline")  # An export has no such file.
        safetensors.save_file(_upgrade_weights(safetensors.load_file(file)), file)


def _package_settings(package: Path) -> Settings:
    stored = read_yaml(path := package / MODEL_FOLDER / SETTINGS_FILE)
    if not isinstance(stored, dict) or "architecture" not in stored:
        raise MumuError(f"{path} is not the config of a model that `mumu train` made.")
    check_format_version(stored.get("format_version"), SETTINGS_FORMAT, path)
    if stored["format_version"] != 1:
        raise MumuError(f"{path.parent} lacks its training.json. Pack or copy the model again.")
    return convert(_upgrade_settings(stored), Settings, path)


def package_provenance(package: Path) -> Provenance:
    config = _upgrade_config(read_yaml(path)) if (path := package / "training.yaml").is_file() else None
    if (path := package / "export.json").is_file():
        rules = read_json(path)["rules"]
    else:
        rules = {"tags": as_json(_package_settings(package).tags)}
    readme = read_text(path) if (path := package / "README.md").is_file() else ""
    training = re.search(
        r"^It was (trained for [\d,]+ steps of \d+ images|not fine-tuned)", readme, re.MULTILINE
    )
    description = f"{training[0]}." if training else "Its package does not say how it was trained."
    return Provenance(config=config, rules=rules, description=description)


def run_provenance(run: Run) -> Provenance:
    stored, plan, train = read_json(run.folder / RUN_FILE), run.info.plan, run.config.train
    # A plain image encoder had a tokenizer in base/, and no pretrained part but itself.
    is_encoder = bool(run.info.base_model) and (run.folder / _BASE_FOLDER).is_dir()
    stage = Stage(
        steps=plan.steps,
        images_per_step=plan.images_per_step,
        lora_rank=0 if is_encoder and train.freeze_image_encoder else train.lora.rank,
        generated_data=stored["generated"],
        teacher="another model" if run.info.teacher else None,
    )
    earlier = Provenance(
        rules={}, description="An earlier run, which is no longer at hand." if run.info.init else ""
    )
    if run.info.init and Path(run.info.init) != run.folder.resolve():
        with suppress(MumuError, OSError):
            path = Path(run.info.init, RUN_FILE)
            if (info := convert(upgrade_run_info(read_json(path)), RunInfo, path)).format_version == 1:
                earlier = run_provenance(Run(path.parent, info))
    return Provenance(
        config=run.config.portable(),
        rules=plan.rules,
        stages=(*earlier.stages, stage) if plan.steps else (),
        train_digests=(*earlier.train_digests, plan.data_digest or ""),
        validation_digests=(
            *earlier.validation_digests,
            (run.info.validation and plan.validation_digest) or "",
        ),
        description=earlier.description,
    )


def run_fingerprint(run: Run) -> str:
    paths = [run.folder / name for name in (RUN_FILE, WEIGHTS_FILE, _INHERITED_FILE, _BASE_FOLDER)]
    return digest_of(list(map(fingerprint, [*paths, *map(Path, filter(None, [run.info.base_model]))])))


def _initial_model(run: Run) -> "UnifiedModel":
    """The run's model without its learned weights."""
    building = require("mumu_baseline.building", "baseline")
    from safetensors.torch import load_file
    from transformers import AutoImageProcessor, AutoTokenizer

    from mumu_baseline.runtime.models.pretrained import Pretrained

    stored, base_folder = read_json(run.folder / RUN_FILE), (run.folder / _BASE_FOLDER).resolve()
    base = Pretrained(run.info.base_model or str(base_folder), run.info.base_revision)
    model_config = msgspec.structs.replace(run.config.model, name=base.name, scratch=None)
    model = building.create_model(msgspec.structs.replace(run.config, model=model_config), run.rules, base)
    network, processor, settings = model.network, model.processor, as_json(model.settings)
    if model.family == "encoder":
        processor = AutoTokenizer.from_pretrained(base_folder)
        network.decoder.resize_token_embeddings(len(processor), mean_resizing=False)
    # It took the mean and the deviation that the processor names, even where that does something else.
    if not (named := base.config.get("pretrained_cfg")):
        images = getattr(processor, "image_processor", None) or base.load(AutoImageProcessor)
        named = {"mean": images.image_mean, "std": images.image_std, "resample": int(images.resample)}
    settings["architecture"] |= {
        "mean": named["mean"],
        "std": named["std"],
        "resample": named.get("resample", 3),
    }
    settings["architecture"]["bgr"] = False
    if (run.folder / _INHERITED_FILE).is_file():
        network.load_state_dict(load_file(run.folder / _INHERITED_FILE), strict=False)
    settings |= {
        "base_model": settings["base_model"] if run.info.base_model else f"{run.config.name} (from scratch)",
        "trained_categories": stored["categories"],
        "thresholds": stored.get("inherited_thresholds", {}),
        "heads": stored.get("heads", {}),
        "generates_boxes": True,
        "generates_captions": True,
    }
    settings = _upgrade_settings(settings) | {"validated_box_source": None}
    return type(model)(network, processor, convert(settings, Settings, run.folder / RUN_FILE)).eval()


def convert_run(run: Run, out: Path) -> None:
    """Write the checkpoint of a run's best step into `out`."""
    model = _initial_model(run)
    from safetensors import safe_open

    from mumu_baseline.building import load_trained_state, make_trainable, model_errors

    path, lora = run.folder / WEIGHTS_FILE, None
    with model_errors(path), safe_open(path, "pt") as file:
        weights, tuned = file.get_tensors(), {key: json.loads(text) for key, text in file.metadata().items()}
    if run.info.plan.steps:
        lora = make_trainable(model, run.config.train)
    else:
        model.network.requires_grad_(False)
    load_trained_state(model, _upgrade_weights(weights), path)
    if lora is not None:
        lora.merge_and_unload()
    source = tuned.get("box_source", "generated") if model.settings.generates_boxes else None
    settings = msgspec.structs.replace(
        model.settings, thresholds=tuned["thresholds"], validated_box_source=source
    )
    model.settings = _without_untrained_head(settings)
    model.box_head = model.box_head if model.settings.box_head else None
    model.save(out)


def upgrade_unfinished_run(run: Run) -> Run:
    """Rewrite it in place, so that it can resume. run.json changes last, so a kill here loses nothing."""
    import torch

    provenance, resume_file = run_provenance(run), run.folder / RESUME_FILE
    for name in (
        (INITIAL_FOLDER, MODEL_FOLDER) if (run.folder / WEIGHTS_FILE).is_file() else (INITIAL_FOLDER,)
    ):
        with scratch_folder(run.folder / name) as scratch:
            if name == MODEL_FOLDER:
                convert_run(run, scratch)
            else:
                _initial_model(run).save(scratch)
            provenance.save(scratch)
            swap_folder(scratch, run.folder / name)
    if not resume_file.is_file():
        raise MumuError(f"{run.folder} has no {RESUME_FILE} to resume from. Train on from it with --init.")
    state = torch.load(resume_file, "cpu", weights_only=True)
    state["weights"] = _upgrade_weights(state["weights"])
    for group in state["optimizer"]["param_groups"]:
        group["peak_lr"] = group["peak"]
    with atomic_file(resume_file) as scratch:
        torch.save(state, scratch)
    upgraded = run.updated(format_version=RUN_FORMAT)
    for name in (WEIGHTS_FILE, _INHERITED_FILE, _BASE_FOLDER):
        remove(run.folder / name)
    return upgraded
