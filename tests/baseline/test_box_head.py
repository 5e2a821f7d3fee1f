"""The open-vocabulary head: what it may learn from, and what it gives."""

import json
from types import SimpleNamespace

import msgspec
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou, nms

from mumu_baseline import export_package, train
from mumu_baseline.config import changed
from mumu_baseline.runs import WORK_FOLDER
from mumu_baseline.runtime import pipeline
from mumu_baseline.runtime.generation.requests import BoxRequest
from mumu_baseline.runtime.heads.box import BoxHead
from mumu_baseline.runtime.heads.box.geometry import nms_mask, pairwise_iou
from mumu_baseline.runtime.predictor import Predictor
from mumu_baseline.runtime.settings import Category as Name
from mumu_baseline.tasks.box import losses, teacher
from mumu_baseline.tasks.box.embeddings import embed_crops, embed_texts
from mumu_baseline.tasks.box.names import Mentions, caption_names, choose_names, general_names
from mumu_scoring.common.images import find_images
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files
from tests.baseline.helpers import best_weights, largest_difference, quick_config

SIGLIP = "google/siglip-base-patch16-224"
LEFT, RIGHT = (0.0, 0.0, 0.4, 1.0), (0.6, 0.0, 1.0, 1.0)


def truth_of(boxes, names, crowds):
    crowds = torch.tensor([crowds])
    return losses.TrueBoxes(torch.tensor([boxes]), torch.tensor([names]), (~crowds).float(), crowds)


def test_iou_and_nms_agree_with_torchvision():
    corners = torch.rand(60, 2, generator=torch.Generator().manual_seed(0)).repeat(1, 2) * 0.6
    boxes = corners + torch.tensor([0, 0, 0.3, 0.3])
    overlaps = pairwise_iou(boxes, boxes)
    assert torch.allclose(overlaps, box_iou(boxes, boxes), atol=1e-6)
    kept = nms_mask(overlaps[None] > 0.7)[0].nonzero()[:, 0]
    assert kept.tolist() == nms(boxes, -torch.arange(60.0), 0.7).tolist() and len(kept) < 60


@pytest.mark.parametrize(("listed", "wanted"), [(0, [0]), (1, [2])])
def test_a_base_or_listed_name_wins_a_place_from_a_likelier_general_one(listed, wanted):
    sizes = {"width": 8, "embedding_width": 8, "text_width": 8, "dropout": 0}
    own = {"names": ["base", "general", "last"], "base_names": 1, "listed_names": listed, **sizes}
    head = BoxHead(SimpleNamespace(heads={"box": own}, architecture=SimpleNamespace(grid_widths=[8]))).eval()
    head.name_logits = lambda scan, boxes: torch.tensor([[[0.4, 0.9, 0.5]]]).logit()
    grid = torch.ones(1, 4, 4, 8)
    assert head(grid, 1, 1)[2][0].tolist() == wanted
    _, scores, names = head(grid, 1, 3)
    assert names[0].tolist() == [1, 2, 0] and torch.isclose(scores[0, 0] / scores[0, 2], torch.tensor(2.25))


def test_only_an_exhaustive_name_outside_its_crowds_is_a_negative():
    logits = torch.zeros(1, 2, 4, requires_grad=True)
    # Name 0 is partly labelled, 1 was looked for, 2 was not, and 3 has a crowd on the right.
    truth = truth_of([LEFT, RIGHT], [0, 3], [False, True])
    exhaustive = torch.tensor([[False, True, False, True]])
    losses.name_loss(torch.tensor([[LEFT, RIGHT]]), logits, truth, exhaustive).backward()
    assert (-logits.grad.sign()).tolist() == [[[1, -1, 0, -1], [0, -1, 0, 0]]]


@pytest.mark.parametrize(("background", "crowd", "is_negative"), [(1, 0, True), (0, 0, False), (1, 1, False)])
def test_an_empty_place_is_background_only_if_all_was_looked_for(background, crowd, is_negative):
    truth = truth_of([LEFT, RIGHT][: 1 + crowd], [0, 0][: 1 + crowd], [False, True][: 1 + crowd])
    boxes, logits = torch.tensor([[LEFT, RIGHT, LEFT, RIGHT]]), torch.zeros(1, 4, requires_grad=True)
    losses.proposal_loss(boxes, logits, truth, torch.tensor([float(background)])).backward()
    assert logits.grad[0, 0] < 0 and (logits.grad[0, 1] > 0) == is_negative


def test_the_vocabulary_joins_categories_general_names_and_the_nouns_of_captions():
    captions = [["Two zorbles eat a hot dog near the puppy.", "A man and a zorble."]] * 3 + [
        ["A lone gizmo."]
    ]
    said = caption_names(captions, phrases=False)
    categories = [Name(name="dog", synonyms=("puppy",))]
    names = choose_names(categories, [*general_names(), "hot dog", *said])
    assert names[0] == "dog" and {"zorble", "man", "umbrella"} <= set(names)
    assert not {"puppy", "gizmo", "zorbles"} & set(names) and len(set(names)) == len(names) > 1150
    found = Mentions(categories, names).within(["Two zorbles eat hot dogs."])
    assert {names[row] for row in found} == {"zorble", "hot dog"}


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
def test_novel_names_and_their_boxes_change_no_weight_and_no_name(tmp_path):
    config = quick_config("train.steps=3", "heads.box.general_names=true")
    runs = [
        train(
            config,
            write_photos(tmp_path / f"train{number}", *hidden),
            tmp_path / f"run{number}",
            validation=write_photos(tmp_path / f"validation{number}", *hidden, captions=["A dog."]),
        )
        for number, hidden in enumerate([(), ("kite", (30, 30, 60, 60)), ("zorble", (0, 40, 20, 64))])
    ]
    for run in runs[1:]:
        assert largest_difference(best_weights(runs[0].folder), best_weights(run.folder)) == 0
        assert run.info.heads == runs[0].info.heads
    assert "zorble" not in (runs[2].folder / "run.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "exhaustive"),
    [({}, [True, True]), ({"absent": []}, [True, False]), ({"partial": ["dog"]}, [False, True])],
)
def test_a_records_fields_decide_which_names_are_exhaustive(tmp_path, monkeypatch, fields, exhaustive):
    seen, name_loss = [], losses.name_loss
    monkeypatch.setattr(losses, "name_loss", lambda *given: seen.append(given[3]) or name_loss(*given))
    train(quick_config("train.steps=1"), write_photos(tmp_path / "train", **fields), tmp_path / "run")
    assert seen and all(row == exhaustive for batch in seen for row in batch.tolist())


@pytest.mark.slow
def test_listed_names_are_added_without_training_and_no_box_prompt_is_decoded(
    quick_run, demo, tmp_path, monkeypatch
):
    asked, generate = [], pipeline.generate

    def record(backbone, questions, *rest):
        asked.extend(request for _, request in questions)
        return generate(backbone, questions, *rest)

    monkeypatch.setattr(pipeline, "generate", record)
    changes = {"boxes": "head", "categories": [{"name": "Purple_Zorble"}]}
    predictor = Predictor(export_package(quick_run.folder, tmp_path / "package", changes=changes) / "model")
    head = predictor.model.heads["box"]
    assert head.own.names == (*quick_run.info.heads["box"]["names"], "purple zorble")
    trained = best_weights(quick_run.folder)["box_head.name_embeddings"]
    assert torch.allclose(head.name_embeddings[:-1], trained, atol=1e-3)
    boxes = predictor.predict(next(iter(find_images(demo.split("validation").folder).values())))["detections"]
    assert 100 < len(boxes) <= 300 and len({box["score"] for box in boxes}) > 50
    assert asked and not any(isinstance(request, BoxRequest) for request in asked)


@pytest.mark.slow
def test_on_a_frozen_encoder_the_head_changes_no_weight_of_the_tags_or_the_captions(demo, tmp_path):
    frozen = "train.freeze_image_encoder=true", "train.lora.rank=2", "train.language_every=2"
    with_head, without = (
        best_weights(train(quick_config(*frozen, head), demo.split("train").folder, tmp_path / name).folder)
        for name, head in (("with", "heads.box.dropout=0.1"), ("without", "heads.box=null"))
    )
    assert any("lora_A" in name for name in without) and len(with_head) > len(without)
    assert largest_difference({name: with_head[name] for name in without}, without) == 0


@pytest.mark.slow
def test_validation_chooses_the_best_source_of_boxes(quick_run):
    sources = quick_run.info.best.box_sources
    assert set(sources) == {"head", "generated", "fused"}
    assert quick_run.info.best.scores["detection"] == max(sources.values())


@pytest.mark.slow
def test_the_real_teacher_names_the_crops_of_a_photo(shared_data):
    data = shared_data / "coco_open_vocabulary"
    labels = json.loads((data / "instances_validation.json").read_text())
    names = {category["id"]: category["name"] for category in labels["categories"]}
    wanted = ["bus", "cake", "elephant", "pizza"]
    found = []
    for name in wanted:
        own = (each for each in labels["annotations"] if names[each["category_id"]] == name)
        x, y, width, height = (largest := max(own, key=lambda each: each["bbox"][2] * each["bbox"][3]))[
            "bbox"
        ]
        (file,) = (each["file_name"] for each in labels["images"] if each["id"] == largest["image_id"])
        image = Image.open(data / "images" / file).convert("RGB")
        box = torch.tensor([[[x, y, x + width, y + height]]]) / torch.tensor(image.size * 2)
        pixels = torch.frombuffer(bytearray(image.resize((320, 320)).tobytes()), dtype=torch.uint8)
        found.append(embed_crops(SIGLIP, pixels.view(1, 320, 320, 3).permute(0, 3, 1, 2), box, 160)[0, 0])
    assert (torch.stack(found).float() @ embed_texts(SIGLIP, wanted).T).argmax(dim=1).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("cached", [False, True])
def test_the_teacher_teaches_and_with_cached_features_sees_a_photo_once(
    tmp_path, monkeypatch, cached, precision
):
    looked = []

    def embed(_model, pixels, boxes, _size):
        looked.append(len(pixels))
        return embed_texts("spelling", ["kite"]).expand(*boxes.shape[:2], -1).half()

    monkeypatch.setattr(teacher, "embed_crops", embed)
    monkeypatch.setattr(teacher, "model_cache", lambda *_: tmp_path / "cache")
    monkeypatch.setattr("mumu_baseline.tasks.box.find_model", lambda name: SimpleNamespace())
    changes = [
        "heads.box={teacher: spelling, teacher_crops: 2, teacher_start: 0, caption_weight: 0}",
        *("train.steps=12", "train.tasks.tags=0", "train.freeze_image_encoder=true"),
        f"train.precision={precision}",
    ]
    config = quick_config(*changes, f"train.cache_features={msgspec.json.encode(cached).decode()}")
    photos, distances = write_photos(tmp_path / "train"), []
    for weight in (1, 1e-6):
        weighted = changed(config, {"heads": {"box": {"teacher_weight": weight}}})
        run = train(weighted, photos, tmp_path / f"run-{len(distances)}")
        assert not (run.folder / WORK_FOLDER).exists()
        late = json.loads((run.folder / "history.json").read_text())["losses"][6:]
        distances.append(sum(step["teacher"] for step in late))
    taught, untaught = distances
    assert taught < untaught / 5
    assert sum(looked) == (6 if cached else 2 * 48)
