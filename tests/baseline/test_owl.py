"""The pretrained detector. Its weights are random and tiny, except where a test says otherwise."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps

from mumu_baseline import evaluate, export_onnx, load, load_config, pack, train
from mumu_baseline.config import parse_changes
from mumu_baseline.losses import BoxTargets
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.training.detector_loss import detector_loss, retention_loss
from mumu_scoring.common.images import find_images
from mumu_scoring.predictions import ModelInfo, Prediction, write_predictions
from tests.baseline.helpers import (
    NO_BOXES,
    OWL_VIT,
    UNVALIDATED,
    best_weights,
    changed_split,
    logged_losses,
    save_tiny_detector,
)

SMALL = (
    "model.decoder={vocabulary: 300, width: 32, layers: 1}",
    "heads.box.general_names=false",
    "heads.tags=null",
    "train.steps=3",
    "train.batch_size=4",
    "train.precision=float32",
    "predict.caption_tokens=6",
    "predict.categories=[{name: kite}]",
)


@pytest.fixture(scope="module")
def tiny_owl(tmp_path_factory):
    return save_tiny_detector(tmp_path_factory.mktemp("owl"), transformers.OwlViTConfig)


def owl_config(folder, *changes):
    return load_config("owlvit", model=str(folder), changes=parse_changes([*SMALL, *changes]))


@pytest.fixture(scope="module")
def run(tiny_owl, train_split, java, tmp_path_factory):
    return train(
        owl_config(tiny_owl, "train.validation_images=2"), train_split, tmp_path_factory.mktemp("run")
    )


@pytest.mark.slow
def test_with_real_weights_and_no_training_the_boxes_are_those_of_transformers(shared_data, tmp_path):
    photo = Image.open(shared_data / "coco_sample/images/000000000139.jpg")
    names = ["chair", "tv", "vase"]
    changes = ["train.steps=0", "heads.box.general_names=false"]
    listed = {"predict": {"categories": [{"name": name} for name in names]}}
    config = load_config("owlvit", changes=parse_changes(changes) | listed)
    ours = load(train(config, None, tmp_path / "run").folder).predict(photo).detections

    processor = transformers.AutoProcessor.from_pretrained(OWL_VIT)
    inputs = processor(text=[[f"a photo of a {name}." for name in names]], images=photo, return_tensors="pt")
    with torch.no_grad():
        outputs = transformers.OwlViTForObjectDetection.from_pretrained(OWL_VIT)(**inputs)
    [theirs] = processor.post_process_grounded_object_detection(outputs, 0.1, [photo.size[::-1]], [names])
    for name in names:
        best = next(box for box in ours if box.label == name)
        rows = [row for row, label in enumerate(theirs["text_labels"]) if label == name]
        row = max(rows, key=lambda row: theirs["scores"][row])
        assert best.bbox_xyxy == pytest.approx(theirs["boxes"][row].tolist(), abs=0.2)
        assert best.score == pytest.approx(theirs["scores"][row].item(), abs=0.01)


@pytest.mark.parametrize("size", [(128, 80), (72, 128)])
def test_owlv2_with_random_weights_pads_and_finds_the_boxes_of_transformers(size, tmp_path):
    images = transformers.Owlv2ImageProcessor(size={"height": 128, "width": 128})
    folder = save_tiny_detector(tmp_path / "owlv2", transformers.Owlv2Config, images)
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    run = train(owl_config(folder, "train.steps=0", "predict.head_nms_iou=1"), None, tmp_path / "run")
    ours = load(run.folder).predict(photo).detections

    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text=[["a photo of a kite."]], images=photo, return_tensors="pt")
    with torch.no_grad():
        outputs = transformers.Owlv2ForObjectDetection.from_pretrained(folder)(**inputs)
    [theirs] = processor.post_process_grounded_object_detection(outputs, 0, [size[::-1]])
    boxes = theirs["boxes"].clamp(torch.zeros(4), torch.tensor(size * 2))
    inside = boxes[(boxes[:, :2] < boxes[:, 2:]).all(dim=1)]
    assert 0 < len(inside) < len(boxes)
    # In any order: text embeddings in bfloat16 swap nearly equal scores.
    distances = torch.cdist(torch.tensor([box.bbox_xyxy for box in ours]), inside, p=torch.inf)
    assert len(ours) == len(inside) and all(distances.amin(dim=axis).max() < 0.1 for axis in (0, 1))

    both_ways = load(run.folder, changes={"flip": True})
    plain, mirrored = (both_ways.predict(view).detections[0] for view in (photo, ImageOps.mirror(photo)))
    x1, y1, x2, y2 = mirrored.bbox_xyxy
    assert plain.bbox_xyxy == pytest.approx((size[0] - x2, y1, size[0] - x1, y2), abs=0.2)


def test_runs_with_one_encoder_share_its_pass_over_a_split_of_tags(run, demo, tmp_path, monkeypatch):
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))
    whole, changes = demo.split("validation"), {"tag_cues": "none"}
    split = changed_split(whole, tmp_path / "tags", [], [NO_BOXES | {"captions": None}] * 10)
    options = {"skip": ["spice", "clipscore"], "with_costs": False, "changes": changes}
    answers = load(run.folder, changes=changes).predict(list(find_images(split).values()))
    tags = [
        Prediction(name, a.tags, [], "Image.") for name, a in zip(find_images(split), answers, strict=True)
    ]
    write_predictions(tmp_path / "full.json", ModelInfo(1, 1, 1), tags)
    (full,) = evaluate(tmp_path / "full.json", split, tmp_path / "out", skip=options["skip"]).models
    encoded, real = [], UnifiedModel.encode
    monkeypatch.setattr(UnifiedModel, "encode", lambda *given: encoded.extend(given[1]) or real(*given))
    runs = run.folder, shutil.copytree(run.folder, tmp_path / "copy")
    for model in evaluate(runs, split, tmp_path / "out", **options).models:
        assert model.scores["tagging"] == full.scores["tagging"] > 0
        assert not any("caption" in warning or "box" in warning for warning in model.warnings)
    assert len(encoded) == 10


def test_only_looks_for_the_listed_categories_under_their_listed_names(run, train_split):
    photo = next(iter(find_images(train_split).values()))
    plural = load(run.folder).model.settings.trained_categories[0].name + "s"
    listed = [{"name": plural}, {"name": "kite"}]
    added = load(run.folder, changes={"categories": listed}).predict(photo)
    alone = load(run.folder, changes={"categories": listed, "only_listed": True}).predict(photo)
    assert {box.label for box in alone.detections} == {plural, "kite"}
    assert len({box.label for box in added.detections}) > 2 and alone.caption == added.caption


def test_training_changes_the_heads_and_not_the_tower_and_holds_no_text_tower(run, tiny_owl):
    before = transformers.OwlViTForObjectDetection.from_pretrained(tiny_owl)
    after = load(run.folder).model.network
    assert not torch.equal(before.box_head.dense2.weight, after.detector.box_head["dense2"].weight)
    assert not torch.equal(before.class_head.dense0.weight, after.detector.class_head["dense0"].weight)
    torch.testing.assert_close(
        before.owlvit.vision_model.state_dict(), after.vision.vision_model.state_dict()
    )
    assert not [name for name in best_weights(run.folder) if "text" in name]
    assert {"boxes", "classes", "retention", "caption", "tags"} == set(logged_losses(run.folder)[-1])


def test_the_caption_decoder_reads_the_detected_objects(run, train_split):
    model = load(run.folder).model
    features = model.encode(torch.randint(256, (1, 3, 128, 128), dtype=torch.uint8))
    before = model.language_tokens(features)
    model.network.detector.box_head["dense2"].bias += 1
    assert (model.language_tokens(features) != before).any(dim=2)[0].tolist() == [False] * 6 + [True] * 8


def test_lora_in_the_tower_trains_with_augmentation(tiny_owl, train_split, tmp_path):
    changes = "train.freeze_image_encoder=false", "train.lora.rank=2", "train.smallest_crop=0.5", UNVALIDATED
    after = load(train(owl_config(tiny_owl, *changes), train_split, tmp_path).folder).model.network.vision
    before = transformers.OwlViTForObjectDetection.from_pretrained(tiny_owl).owlvit
    first, second = (tower.vision_model.encoder.layers[0].mlp.fc1.weight for tower in (before, after))
    assert 0 < (first - second).abs().max() < 0.01


def test_the_losses_assign_the_best_token_and_hold_the_other_classes():
    boxes = torch.tensor([[[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.6], [0.6, 0.6, 1, 1]]])
    logits = torch.zeros(1, 3, 2, requires_grad=True)
    exhaustive = torch.tensor([[True, False]])
    targets = BoxTargets(
        boxes[:, :1],
        torch.tensor([[0]]),
        torch.ones(1, 1),
        torch.tensor([[False]]),
        exhaustive,
        *torch.ones(3, 1, 1),
    )
    regression, classification = detector_loss(boxes, logits, targets)
    classification.backward()
    assert regression.item() == pytest.approx(0, abs=1e-5)
    # The exact box goes up, its duplicate and the stray box go down, and the unchecked class stays.
    assert logits.grad[0].sign().tolist() == [[-1, 0], [1, 0], [1, 0]]
    assert retention_loss(logits, logits.detach()) == 0 < retention_loss(logits + 1, logits.detach())


@pytest.mark.slow
def test_it_passes_a_rerun_as_one_model_and_exports(run, demo, mumu, bubblewrap, tmp_path):
    split = demo.split("validation")
    data = changed_split(split, tmp_path / "data", split.categories, [{}] * 3)
    packed = pack(run.folder, data, tmp_path / "owl.zip")
    mumu("reproduce", packed.path, "--images", data, "--out", tmp_path / "out", "--python", sys.executable)
    verdict = json.loads((tmp_path / "out/verdict.json").read_text())
    assert (verdict["verdict"], verdict["reasons"]) == ("pass", [])
    agreement = export_onnx(run.folder, tmp_path / "export", images=data).agreement
    assert agreement.whole == agreement.images == len(find_images(data))
