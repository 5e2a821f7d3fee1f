"""Tags from an image-text teacher, and what labels make of them."""

import numpy as np
import pytest
import torch

from mumu_baseline import load, load_config, train, tune
from mumu_baseline.config import SIGLIP, parse_changes
from mumu_baseline.runtime.images import load_image
from mumu_baseline.runtime.models.tag_head import rival_logits
from mumu_baseline.tag_teacher import TagTeacher
from mumu_baseline.training.tag_prior import ridge_regression
from mumu_baseline.training.validation import tune_thresholds
from mumu_scoring.split import Record
from tests.baseline.helpers import write_split

SCENES = {"forest": "forest", "mountain": "mountain", "sea": "ocean", "street": "street"}


def test_ridge_regression_recovers_a_linear_map_and_does_not_fit_noise():
    torch.manual_seed(0)
    inputs, weight = torch.randn(200, 20) + 3, torch.randn(2, 20)
    found, bias = ridge_regression(inputs, inputs @ weight.T + 5)
    torch.testing.assert_close(inputs @ found.T + bias, inputs @ weight.T + 5, atol=0.05, rtol=0)
    noise, _ = ridge_regression(torch.randn(200, 150), torch.randn(200, 8))
    assert noise.abs().max() < 0.05


def test_a_tag_competes_with_its_namespace_and_indoor_only_with_outdoor():
    tags = ["quality:blur", "scene:beach", "scene:indoor", "scene:outdoor", "scene:park", "event:party"]
    teacher = TagTeacher(SIGLIP, tags)
    similarities = torch.tensor([[9.0, -2, 1, 8, 0] + [-50] * (len(teacher.texts) - 6) + [-1]])
    assert teacher.tags == tags[1:]
    assert rival_logits(similarities, teacher.rivals)[0].tolist() == pytest.approx(
        [1, -3, 3, -1, 1], abs=0.01
    )


def test_the_teacher_decides_tags_without_positives_and_adds_sure_negatives_to_others(monkeypatch):
    teacher, beliefs = TagTeacher(SIGLIP, ["event:parade", "event:party"]), [[0.9, 0.9], [0.001, 0.3], [0, 0]]
    monkeypatch.setattr(teacher, "embed_file", torch.tensor)
    monkeypatch.setattr(teacher, "probabilities", lambda rows: torch.tensor(beliefs)[rows])
    targets = np.array([[-1, -1], [-1, -1], [1, -1]])
    assert teacher.fill_gaps(targets, range(3)).tolist() == [[-1, 1], [0, 0], [1, 0]]


@pytest.mark.slow
def test_four_labelled_scenes_leave_other_photos_without_them(shared_data, tmp_path, monkeypatch):
    def record(path, **labels):
        return Record(f"{path.parent.name}-{path.stem}", str(path), *load_image(path)[0].size, **labels)

    config = load_config(
        "mobile",
        changes=parse_changes(
            [
                *("model.image_size=112", "heads.box=null", "train.steps=60", "train.degrade_share=0"),
                *("train.tasks.detect=0", "train.tasks.caption=0.1", "train.captions_per_image=1"),
                "train.validation_images=0",
            ]
        ),
    )
    others = sorted((shared_data / "coco_sample/images").iterdir())[:44]
    scenes = {
        tag: sorted((shared_data / "scene_folders" / name).iterdir())[:6] for name, tag in SCENES.items()
    }
    records = [record(path, captions=["A photo."]) for path in others[:24]]
    records += [record(path, tags={"scene": [tag]}) for tag in scenes for path in scenes[tag][:4]]
    model = load(train(config, write_split(tmp_path / "data", [], records), tmp_path / "run").folder)

    settings = model.model.settings
    assert len(settings.thresholds) == 53
    assert settings.tag_coverage == (
        "4 of the 63 tags had labels in training; 49 learned from the image-text teacher alone; 10 untrained."
    )
    right = [tag in model.predict(path).tags.scene for tag in scenes for path in scenes[tag][4:]]
    forced = [not scenes.keys().isdisjoint(result.tags.scene) for result in model.predict(others[24:])]
    assert np.mean(right) >= 0.75 and np.mean(forced) <= 0.3

    # Tuning also takes the teacher's word that unchecked photos lack the four.
    fitted = []
    monkeypatch.setattr(
        "mumu_baseline.tuning.scoring.tune_thresholds",
        lambda probabilities, targets: fitted.append(targets) or tune_thresholds(probabilities, targets),
    )
    records = [record(path, tags={"scene": [tag]}) for tag in scenes for path in scenes[tag][4:]]
    split = write_split(tmp_path / "tuning", [], records + [record(path) for path in others[24:]])
    tune(tmp_path / "run", split, tmp_path / "tuned", sizes=[], skip=["spice", "clipscore"])
    negatives = (fitted[-1] == 0).sum(axis=0)
    assert all(negatives[settings.tag_names.index(f"scene:{tag}")] > len(records) for tag in scenes)
