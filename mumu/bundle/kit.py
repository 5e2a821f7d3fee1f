"""The starting kit: starting_kit/, the code that it imports, and the files made from a challenge."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import msgspec
import yaml

from mumu.bundle.archive import read_content, under
from mumu.bundle.downloads import Download, id_list
from mumu.bundle.programs import package_files
from mumu_scoring import validate_submission
from mumu_scoring.common.archives import Files, files_in, write_zip
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.predictions import ModelInfo, Prediction, Tags, write_predictions
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category
from mumu_scoring.submission.schema import json_schema

SAMPLE_SUBMISSION = "sample_submission.zip"
_SAMPLE_IMAGES = 4
_TEMPLATE = "template/"
_TEMPLATE_CONFIG = "template/model/config.yaml"
_PLACEHOLDER_FIGURES = ModelInfo(parameters_m=0.001, gflops_224=0.001, peak_memory_gb=0.1)
_SAMPLE_README = b"# Sample submission\n\nEvery prediction is the same placeholder, not the model's output.\n"


def rules_file(rules: Rules) -> bytes:
    return yaml.safe_dump(
        json.loads(msgspec.json.encode(rules)), sort_keys=False, allow_unicode=True
    ).encode()


def base_categories(downloads: Mapping[str, Download]) -> list[Category]:
    """From the public splits alone, so that a test split's list can never ship."""
    public = (download.split.categories for download in downloads.values() if not download.secret)
    base = {category.name: category for categories in public for category in categories if not category.novel}
    return sorted(base.values(), key=lambda category: category.name)


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


def kit_files(rules: Rules, downloads: Mapping[str, Download]) -> Files:
    files = files_in(project_file("starting_kit"))
    files[_TEMPLATE_CONFIG] = _within_vocabulary(read_content(files[_TEMPLATE_CONFIG]), rules)
    validation = downloads["validation"].pictures
    categories = [{"name": base.name, "synonyms": base.synonyms} for base in base_categories(downloads)]
    files |= {
        "rules.yaml": rules_file(rules),
        "tags.json": _json(rules.tags),
        "base_categories.json": _json(categories),
        "predictions.schema.json": _json(json_schema(rules)),
        SAMPLE_SUBMISSION: _sample_submission(files, [picture.image_id for picture in validation], rules),
    }
    for picture in validation[:_SAMPLE_IMAGES]:
        files[f"sample_images/{PurePosixPath(picture.name).name}"] = picture.path
    for name in ("validation", "public_test", "private_test"):
        files[f"image_ids/{downloads[name].folder_name}.txt"] = id_list(downloads[name].pictures)
    return under("starting_kit", files | package_files("mumu_scoring") | package_files("mumu_ingestion"))


def _within_vocabulary(config: bytes, rules: Rules) -> bytes:
    """An organizer's vocabulary may lack a tag of the template's."""
    for tag in yaml.safe_load(config)["quality_tags"]:
        if tag not in rules.tags["quality"]:
            config = config.replace(tag.encode(), b"null")
    return config


def _sample_submission(kit: Files, image_ids: list[str], rules: Rules) -> bytes:
    files = {name.removeprefix(_TEMPLATE): kit[name] for name in kit if name.startswith(_TEMPLATE)}
    with tempfile.TemporaryDirectory() as scratch:
        predictions, sample = Path(scratch, "predictions.json"), Path(scratch, "sample.zip")
        placeholders = (Prediction(image_id, Tags([], [], []), [], "An image.") for image_id in image_ids)
        write_predictions(predictions, _PLACEHOLDER_FIGURES, placeholders)
        write_zip(sample, files | {predictions.name: predictions, "README.md": _SAMPLE_README})
        validation = validate_submission(sample, image_ids=image_ids, rules=rules)
        if not validation.ok:
            raise MumuError(
                f"Under these rules, the kit's sample submission is invalid:\n{validation.report()}"
            )
        return sample.read_bytes()
