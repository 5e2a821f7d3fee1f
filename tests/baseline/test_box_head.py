"""The open-vocabulary head: what it may learn from, and what it gives."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou, nms
from torchvision.transforms.functional import pil_to_tensor

import mumu_baseline
from mumu_baseline import losses, train
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.classes import choose_classes, embed_texts, general_classes
from mumu_baseline.config import SIGLIP, BoxConfig
from mumu_baseline.runs import WORK_FOLDER
from mumu_baseline.runtime import settings
from mumu_baseline.runtime.generation import BoxRequest
from mumu_baseline.runtime.models.box_head import BoxHead
from mumu_baseline.runtime.models.box_ops import nms_mask, pairwise_iou
from mumu_baseline.training.distillation import CropTeacher
from mumu_scoring.common.images import find_images
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files
from tests.baseline.helpers import UNVALIDATED, best_weights, largest_difference, logged_losses, quick_config

LEFT, RIGHT = (0.0, 0.0, 0.4, 1.0), (0.6, 0.0, 1.0, 1.0)


def targets_of(boxes, classes, crowds, exhaustive):
    boxes, classes, crowds, exhaustive = (torch.tensor([v]) for v in (boxes, classes, crowds, exhaustive))
    sure, background = torch.ones(classes.shape), exhaustive.all(dim=1, keepdim=True).float()
    return losses.BoxTargets(boxes, classes, (~crowds).float(), crowds, exhaustive, sure, sure, background)


def test_iou_and_nms_agree_with_torchvision():
    corners = torch.rand(60, 2, generator=torch.Generator().manual_seed(0)).repeat(1, 2) * 0.6
    boxes = corners + torch.tensor([0, 0, 0.3, 0.3])
    overlaps = pairwise_iou(boxes, boxes)
    assert torch.allclose(overlaps, box_iou(boxes, boxes), atol=1e-6)
    kept = nms_mask(overlaps[None] > 0.7)[0].nonzero()[:, 0]
    assert kept.tolist() == nms(boxes, -torch.arange(60.0), 0.7).tolist() and len(kept) < 60


@pytest.mark.parametrize(("listed", "wanted"), [(0, [0]), (1, [2])])
def test_a_base_or_listed_class_wins_a_place_from_a_more_probable_general_one(listed, wanted):
    head_settings = settings.BoxHeadSettings(8, 8, 0, 8, ("base", "general", "last"), 1, listed)
    head = BoxHead(SimpleNamespace(grid_widths=[8]), head_settings).eval()
    head.classify = lambda dense, boxes: torch.tensor([[[0.4, 0.9, 0.5]]]).logit()
    grid = torch.ones(1, 4, 4, 8)
    assert head.detect(grid, 1, 1, 0.5)[2][0].tolist() == wanted
    _, scores, classes = head.detect(grid, 1, 3, 0.5)
    assert classes[0].tolist() == [1, 2, 0] and torch.isclose(scores[0, 0] / scores[0, 2], torch.tensor(2.25))


def test_only_an_exhaustive_class_outside_its_crowds_is_a_negative():
    logits = torch.zeros(1, 2, 4, requires_grad=True)
    # Class 0 is partly labelled, 1 was looked for, 2 was not, and 3 has a crowd on the right.
    targets = targets_of([LEFT, RIGHT], [0, 3], [False, True], [False, True, False, True])
    losses.class_loss(torch.tensor([[LEFT, RIGHT]]), logits, targets).backward()
    assert (-logits.grad.sign()).tolist() == [[[1, -1, 0, -1], [0, -1, 0, 0]]]


@pytest.mark.parametrize(
    ("checked", "crowd", "negative"), [(True, 0, True), (False, 0, False), (True, 1, False)]
)
def test_an_empty_cell_is_background_only_if_all_was_looked_for(checked, crowd, negative):
    objects = (values[: 1 + crowd] for values in ([LEFT, RIGHT], [0, 0], [False, True]))
    boxes, logits = torch.tensor([[LEFT, RIGHT, LEFT, RIGHT]]), torch.zeros(1, 4, requires_grad=True)
    losses.proposal_loss(boxes, logits, targets_of(*objects, [True, checked])).backward()
    assert logits.grad[0, 0] < 0 and (logits.grad[0, 1] > 0) == negative


def test_the_classes_join_categories_and_general_ones_without_synonyms_or_plurals():
    dog = settings.Category(name="dog", synonyms=("puppy",))
    classes = choose_classes([dog], [*general_classes(), "zorble", "zorbles", "puppy"])
    assert classes[0] == "dog" and {"zorble", "umbrella"} <= set(classes)
    assert not {"puppy", "zorbles"} & set(classes) and len(set(classes)) == len(classes) > 1150


def write_photos(folder, hidden=None, box=(30, 30, 60, 60), **fields):
    folder.mkdir()
    objects = [LabelledObject("dog", (4, 4, 28, 28)), *([LabelledObject(hidden, box)] if hidden else [])]
    records = []
    for number in range(6):
        Image.new("RGB", (64, 64), (40 * number, 90, 200)).save(folder / f"{number}.png")
        labels = {"objects": objects, "captions": ["A dog and a kite."], **fields}
        records.append(Record(str(number), f"{number}.png", 64, 64, **labels))
    novel = [Category(hidden, novel=True)] if hidden else []
    write_split_files(folder, [*novel, Category("dog"), Category("cat")], records)
    return folder


@pytest.mark.slow
def test_novel_categories_and_their_boxes_change_no_weight_and_no_class(tmp_path):
    config = quick_config("train.steps=3", "heads.box.general_names=true")
    runs = [
        train(
            config,
            write_photos(tmp_path / f"train{number}", *hidden),
            tmp_path / f"run{number}",
            validation=write_photos(tmp_path / f"validation{number}", *hidden, captions=None),
        )
        for number, hidden in enumerate([(), ("kite", (30, 30, 60, 60)), ("zorble", (0, 40, 20, 64))])
    ]
    for run in runs[1:]:
        assert largest_difference(best_weights(runs[0].folder), best_weights(run.folder)) == 0
        assert (
            open_checkpoint(run.folder).settings.box_head == open_checkpoint(runs[0].folder).settings.box_head
        )
    assert not any(b"zorble" in path.read_bytes() for path in runs[2].folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("fields", "exhaustive"),
    [({}, [True, True]), ({"absent": []}, [True, False]), ({"partial": ["dog"]}, [False, True])],
)
def test_a_records_fields_decide_which_classes_are_exhaustive(tmp_path, monkeypatch, fields, exhaustive):
    monkeypatch.setattr(losses, "class_loss", lambda boxes, logits, targets: sys.exit(targets.exhaustive))
    with pytest.raises(SystemExit) as stopped:
        train(quick_config("train.steps=1"), write_photos(tmp_path / "train", **fields), tmp_path / "run")
    assert all(row == exhaustive for row in stopped.value.code.tolist())


@pytest.mark.slow
def test_listed_classes_are_added_without_training_and_no_box_prompt_is_decoded(quick_run, demo, tmp_path):
    changes = {"boxes": "head", "categories": [{"name": "Purple_Zorble"}]}
    loaded = mumu_baseline.load(
        mumu_baseline.export_package(quick_run.folder, tmp_path / "out", changes=changes)
    )
    head, asked, generate = loaded.model.box_head, [], loaded.model.generate
    loaded.model.generate = lambda prefills, requests: asked.extend(requests) or generate(prefills, requests)
    assert head.settings.classes == (
        *open_checkpoint(quick_run.folder).settings.box_head.classes,
        "purple zorble",
    )
    trained = best_weights(quick_run.folder)["box_head/class_embeddings"]
    assert torch.allclose(head.class_embeddings[:-1].cpu(), trained, atol=1e-3)
    boxes = loaded.predict(next(iter(find_images(demo.split("validation").folder).values()))).detections
    assert 50 < len({box.score for box in boxes}) <= len(boxes) <= 300
    assert asked and not any(isinstance(request, BoxRequest) for request in asked)


@pytest.mark.slow
def test_on_a_frozen_encoder_the_head_changes_no_weight_of_the_tags_or_the_captions(train_split, tmp_path):
    frozen = "train.freeze_image_encoder=true", "train.lora.rank=2", "train.language_every=2", UNVALIDATED
    with_head, without = (
        best_weights(train(quick_config(*frozen, head), train_split, tmp_path / name).folder)
        for name, head in (("with", "heads.box.dropout=0.1"), ("without", "heads.box=null"))
    )
    assert any("caption" in step for step in logged_losses(tmp_path / "without")) and len(with_head) > len(
        without
    )
    assert largest_difference({name: with_head[name] for name in without}, without) == 0


@pytest.mark.slow
def test_validation_chooses_the_best_source_of_boxes(quick_run):
    sources = quick_run.info.best.box_sources
    assert set(sources) == {"head", "generated", "fused"}
    assert quick_run.info.best.scores["detection"] == max(sources.values())


@pytest.mark.slow
def test_the_real_teacher_classifies_the_crops_of_a_photo(shared_data):
    data = shared_data / "coco_open_vocabulary"
    labels = json.loads((data / "instances_validation.json").read_text())
    names = {category["id"]: category["name"] for category in labels["categories"]}
    files = {image["id"]: image["file_name"] for image in labels["images"]}
    wanted, embeddings = ("bus", "cake", "elephant", "pizza"), []
    model = SimpleNamespace(
        architecture=None, trained_categories=(), box_head=SimpleNamespace(classes=wanted)
    )
    teacher = CropTeacher(BoxConfig(), model, None)
    for name in wanted:
        objects = (item for item in labels["annotations"] if names[item["category_id"]] == name)
        largest = max(objects, key=lambda item: item["bbox"][2] * item["bbox"][3])
        x, y, width, height = largest["bbox"]
        image = Image.open(data / "images" / files[largest["image_id"]]).convert("RGB")
        box = torch.tensor([[[x, y, x + width, y + height]]]) / torch.tensor(image.size * 2)
        with torch.no_grad():
            embeddings.append(teacher._embed(pil_to_tensor(image.resize((320, 320)))[None], box)[0, 0])
    assert (torch.stack(embeddings) @ embed_texts(SIGLIP, wanted).T).argmax(dim=1).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("cached", "precision"), [("false", "float32"), ("true", "bfloat16")])
def test_the_teacher_teaches_and_with_cached_features_sees_a_photo_once(
    tmp_path, monkeypatch, cached, precision
):
    embedded = []

    def embed(_teacher, pixels, boxes):
        embedded.append(len(pixels))
        return embed_texts("spelling", ["kite"]).expand(*boxes.shape[:2], -1).clone()

    monkeypatch.setattr(CropTeacher, "_embed", embed)
    monkeypatch.setattr("mumu_baseline.training.initial.find_dual_encoder", lambda name: None)
    changes = [
        "heads.box={teacher: spelling, teacher_crops: 2, teacher_start: 0, general_names: true}",
        *("train.steps=12", "train.tasks.tags=0", "train.freeze_image_encoder=true"),
        *("train.language_every=99", f"train.precision={precision}", f"train.cache_features={cached}"),
    ]
    photos, divergences = write_photos(tmp_path / "train"), []
    for weight in (1, 0.000001):
        config = quick_config(*changes, f"heads.box.teacher_weight={weight:f}")
        run = train(config, photos, tmp_path / f"run-{len(divergences)}")
        assert not (run.folder / WORK_FOLDER).exists()
        divergences.append(sum(step["distillation"] for step in logged_losses(run.folder)[6:]))
    taught, untaught = divergences
    assert taught < untaught / 5
    assert sum(embedded) == 2 * (6 if cached == "true" else 48)
