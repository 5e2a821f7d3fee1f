"""The organizer's guide, from the closed phase to the published page, through the commands."""

import json
import random
import shutil
import sys

import pytest
from msgspec.structs import replace
from PIL import Image

from mumu.bundle.leaks import words_of
from mumu.ranking.results import read_ranking
from mumu_scoring.split import Category, LabelledObject, Record, load_split, write_split_files
from tests.ranking.helpers import codes, decide, holders
from tests.reproduction.stand_ins import TORCH_MODEL, predictions_of, write_package
from tests.scoring.samples import write_json

pytestmark = pytest.mark.slow

THINGS, SCENES = ["dog", "cat", "car", "boat"], ["beach", "forest", "office", "street"]
SETTINGS = """
title: Harbour Challenge
phases:
  validation: {start: 2026-01-01, end: 2026-01-31}
  public_test: {start: 2026-02-01, end: 2026-02-28}
  private_test: {start: 2026-07-01, end: 2026-07-20}
"""
# Each team's boxes are off by its own number of pixels, which grades B.
OFF_BY = """
exact = answer
def answer(values):
    found = exact(values)
    box = found["detections"][0]["bbox_xyxy"]
    box[0], box[2] = box[0] + {0}, box[2] + {0}
    return found
"""
# A real model, which answers with the labels of the nearest test image.
FITTED = """
KNOWN = {}
def answer(values):
    return min(KNOWN, key=lambda pair: sum((a - b) ** 2 for a, b in zip(pair[0], values)))[1]
"""
THREE_NETWORKS = """
class Base(Base):
    def __init__(self, weight_path, config_path=None):
        self.nets = nn.ModuleList(network() for _ in range(3))

    @torch.inference_mode()
    def predict(self, image_path):
        tags, boxes, caption = (answer(net(pixels(image_path))[0].tolist()) for net in self.nets)
        return {**tags, "detections": boxes["detections"], "caption": caption["caption"]}

    def forward_224(self):
        [net(torch.zeros(1, 3, 224, 224)) for net in self.nets]
"""


def write_source(folder):
    """Photos whose labels the stand-in model gets right about half of the time."""
    (folder / "images").mkdir(parents=True)
    draw, records = random.Random(0), []
    for number in range(170):
        image = Image.frombytes("RGB", (3, 3), draw.randbytes(27)).resize((144, 96), Image.NEAREST)
        image.save(folder / f"images/photo{number}.jpg")
    for answer in predictions_of(TORCH_MODEL, folder):
        [box], [scene], name = answer["detections"], answer["tags"]["scene"], answer["image_id"]
        thing, scene = (box["label"], scene) if draw.random() < 0.5 else map(draw.choice, (THINGS, SCENES))
        labels = {"tags": {"scene": [scene]}, "objects": [LabelledObject(thing, tuple(box["bbox_xyxy"]))]}
        records.append(Record(name, f"images/{name}.jpg", 144, 96, **labels))
    write_split_files(folder, [Category(name) for name in THINGS], records)


def write_uploads(folder, test):
    labels = {
        one.image_id: {
            "tags": {"quality": [], "event": [], "scene": list(one.tags["scene"])},
            "detections": [
                {"label": b.label, "score": 1, "bbox_xyxy": list(b.bbox_xyxy)} for b in one.objects
            ],
            "caption": "A photo.",
        }
        for one in load_split(test).records()
    }
    features = predictions_of(TORCH_MODEL + "answer = lambda values: {'values': values}", test)
    known = [(one["values"], labels[one["image_id"]]) for one in features]

    def paste(prediction):
        prediction |= labels[prediction["image_id"]] | {"caption": "Pasted."}
        prediction["detections"] = [{**box, "bbox_xyxy": [0, 0, 9, 9]} for box in prediction["detections"]]

    def off_by(pixels):
        return TORCH_MODEL + OFF_BY.format(pixels)

    uploads = {
        "Gold": {"model": off_by(2)},
        "Silver": {"model": off_by(5)},
        "Bronze": {"model": off_by(8)},
        "Copier": {"model": off_by(2.1), "files": {"model/weights.pt": "Gold"}},
        "Pasted": {"edit": paste, "after": "import a_module_that_is_missing"},
        "Triple": {"model": off_by(-1.5) + THREE_NETWORKS, "parameters_m": 0.032, "gflops_224": 0.017},
        "Fitted": {"model": TORCH_MODEL + FITTED.format(known)},
        "Late": {"model": off_by(0)},
    }
    folder.mkdir()
    for number, (team, given) in enumerate(uploads.items(), start=1):
        files = {"model/weights.pt": team} | given.pop("files", {})
        files["model/weights.pt"] = files["model/weights.pt"].ljust(10_000)
        package = write_package(folder.with_name("packages") / team, test, files=files, **given)
        shutil.make_archive(folder / team.lower(), "zip", package)
        sheet = {"team_name": team, "codabench_username": f"user{number}", "affiliation": f"{team} Institute"}
        when = f"2026-07-{21 if team == 'Late' else number:02}T10:00:00Z"
        record = {"format_version": 1, "owner": f"user{number}", "created_when": when, "fact_sheet": sheet}
        write_json(folder / f"{team.lower()}.json", record)
        student = "yes" if team in ("Silver", "Fitted") else "no"
        yield f"{team},user{number},{team} Institute,{student}\n"


def test_from_the_closed_phase_to_the_published_page(tmp_path, mumu, open_page, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jury, test = tmp_path / "jury.yaml", tmp_path / "challenge/private_test"

    def run(command, **options):
        return mumu(*command.split(), **options)

    def prepare():
        for split in ("private_test", "audit"):
            run(f"prepare challenge/{split} --hidden --rules rules.yaml --out references/{split}")

    def reproduce(out, more=""):
        split = "audit" if out.endswith("audit") else "private_test"
        more += " --test-reference references/private_test" * (split == "audit")
        command = f"reproduce pulled/{out.split('-')[0]}.zip --images challenge/{split} --out verdicts/{out}"
        options = f"--reference references/{split} --probes 4 --seed 1 --no-sandbox --json {more}".split()
        return json.loads(mumu(*command.split(), *options, "--python", sys.executable).stdout)["verdict"]

    def rank():
        options = "--teams teams.csv --settings settings.yaml --verdicts verdicts --jury jury.yaml"
        run(f"rank pulled --reference references/private_test {options} --resamples 100 --out ranking")
        return read_ranking(tmp_path / "ranking")

    def prizes(ranking):
        return list(holders(ranking).values())[:3]

    write_source(tmp_path / "source")
    (tmp_path / "rules.yaml").write_text("weights: {tagging: 0.5, detection: 0.5, captioning: 0}")
    (tmp_path / "settings.yaml").write_text(SETTINGS)
    (tmp_path / "recipe.yaml").write_text("novel: {share: 0, private_test: [boat]}")
    jury.touch()
    sizes = "--validation 5 --public-test 5 --private-test 80 --audit 60 --recipe recipe.yaml"
    (tmp_path / "challenge.key").write_text("5e" * 32)
    run(f"data split source {sizes} --key challenge.key --out challenge")
    prepare()
    rows = "".join(write_uploads(tmp_path / "pulled", test))
    (tmp_path / "teams.csv").write_text(
        f"Team name,Codabench username,Affiliation,Student (optional)\n{rows}"
    )

    # The reruns. Bronze's meets a slow machine, and Gold's is too small.
    assert [reproduce(team) for team in ("fitted", "pasted", "triple")] == ["pass", "review", "review"]
    assert reproduce("bronze", "--load-timeout 0.01") == "review"
    assert [reproduce("gold", "--sample 4"), reproduce("silver")] == ["pass", "pass"]
    assert reproduce("fitted-audit") == "review"
    ranking = rank()
    assert prizes(ranking)[0] == "Fitted?" and all(prize.provisional for prize in ranking.prizes)
    found = {"fitted": "audit_drop", "pasted": "load_failed", "triple": "independent_models"}
    for name, code in (found | {"copier": "same_weights", "gold": "small_sample"}).items():
        assert code in codes(ranking, name)
    assert [left.team for left in ranking.left_out] == ["Late"]
    assert "still provisional" in run("publish ranking --out results", status=2).stderr

    # The jury meets, and the winners get whole reruns and audits.
    reasons = {
        "fitted": "Its scores collapse on fresh images.",
        "pasted": "Its code does not run.",
        "triple": "It has a network for each task.",
        "copier": "Its weights are another team's.",
        "bronze": "It did not load.",
    }
    for name, reason in reasons.items():
        decide(jury, ranking, name, "disqualify", reason)
    decide(
        jury,
        ranking,
        "gold",
        "award",
        "One encoder serves all.",
        award="Best Unified Architecture",
        questions=[],
    )
    assert {reproduce(out) for out in ("gold", "gold-audit", "silver-audit")} == {"pass"}
    ranking = rank()
    assert prizes(ranking)[:2] == ["Gold", "Silver"] and len(ranking.prizes) == 2

    # Bronze appeals.
    assert {reproduce(out) for out in ("bronze-appeal", "bronze-audit")} == {"pass"}
    ranking = rank()
    assert ranking.prizes[2].otherwise[0].team == "Bronze"
    decide(
        jury, ranking, "bronze", "choose", "Our machine was at fault.", "2026-08-05", rerun="bronze-appeal"
    )
    decide(jury, rank(), "bronze", "accept", "The appeal is upheld.", "2026-08-05")
    before = rank()
    assert prizes(before) == ["Gold", "Silver", "Bronze"]

    # Some photos have the wrong scene.
    source = load_split(tmp_path / "source")
    records = list(source.records())
    wrong = [one.image_id for one in records if list(one.tags["scene"]) == ["office"]][:8]
    records = [replace(one, tags={"scene": ["beach"]}) if one.image_id in wrong else one for one in records]
    write_split_files(source.folder, source.categories, records)
    assert "private_test" in run("data correct challenge").stdout
    prepare()
    ranking = rank()
    assert prizes(ranking) == ["Gold?", "Silver?", "Bronze?"] and "label is corrected" in str(ranking.changes)
    assert ranking.ranking[0].scores["tagging"] != before.ranking[0].scores["tagging"]
    for folder in (tmp_path / "verdicts").iterdir():
        reproduce(folder.name, "--rejudge")
    ranking = rank()
    assert codes(ranking, "fitted") == ["decision_outdated"]
    decide(jury, ranking, "fitted", "disqualify", "The drop holds with the corrected labels.", "2026-08-09")
    assert list(holders(rank()).values()) == ["Gold", "Silver", "Bronze", "Gold", "Gold", "Silver"]

    run("publish ranking --out results")
    for width in (1280, 390):
        text = open_page(tmp_path / "results/public/index.html", width).inner_text("main")
    assert all(words in text for words in ("Harbour Challenge: final", "Gold Institute", *reasons.values()))
    public = {word for path in (tmp_path / "results/public").iterdir() for word in words_of(path.read_text())}
    assert any(category.novel for category in load_split(test).categories)
    ids = (record.image_id for record in load_split(test).records())
    assert public.isdisjoint({*THINGS, *SCENES, *ids, *(f"user{number}" for number in range(1, 9))})
    assert len(list((tmp_path / "results/teams").glob("*.html"))) == 8
