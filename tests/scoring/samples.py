"""Small splits and submissions for the scoring tests."""

import json
import zipfile

from mumu_scoring import prepare_reference

SKIP = ("spice", "clipscore")
CIDER_ONLY = {"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}}
MODEL_INFO = {"parameters_m": 120.0, "gflops_224": 18.5, "peak_memory_gb": 4.2}
PACKAGE_FILES = {
    "model/weights.safetensors": b"\x01" * 64,
    "model/config.yaml": b"size: 1\n",
    "inference.py": b"raise SystemExit('the scorer ran this')\n",
    "requirements.txt": b"",
    "README.md": b"# A team\n",
}


def box(label, *corners, **more):
    return {"label": label, "bbox_xyxy": list(corners), **more}


def prediction(image_id, detections=(), caption="A thing.", **tags):
    all_tags = {"quality": [], "scene": [], "event": [], **tags}
    return {"image_id": image_id, "tags": all_tags, "detections": list(detections), "caption": caption}


def document(predictions):
    return {"schema_version": "1.0", "model_info": dict(MODEL_INFO), "predictions": predictions}


def record(image_id, **labels):
    return {"image_id": image_id, "image": f"images/{image_id}.jpg", "width": 640, "height": 480, **labels}


CATEGORIES = [{"name": "dog", "synonyms": ["puppy"]}, {"name": "cat"}, {"name": "quokka", "novel": True}]
RECORDS = [
    record(
        "007",
        tags={"quality": ["blur"], "scene": ["indoor"]},
        objects=[box("dog", 10, 20, 110, 220)],
        captions=["A dog sleeps on a sofa.", "A brown dog lies on a couch."],
    ),
    record(
        "a1f0",
        tags={"quality": ["noise"], "event": ["wedding"]},
        objects=[box("quokka", 0, 0, 100, 100), box("cat", 200, 200, 300, 300)],
        captions=["A marsupial smiles at a cat.", "Two animals sit in the grass."],
    ),
    record("b2", captions=["A train crosses a bridge."]),
]


def good_document():
    return document(
        [
            prediction(
                "007", [box("puppy", 10, 20, 110, 220, score=0.9)], "A dog on a sofa.", quality=["blur"]
            ),
            prediction(
                "a1f0", [box("quokka", 0, 0, 100, 72, score=0.5)], "João has a cat.", event=["wedding"]
            ),
            prediction("b2", [], "A train on a bridge."),
        ]
    )


def write_split(folder, categories=CATEGORIES, records=RECORDS):
    folder.mkdir(parents=True)
    (folder / "categories.json").write_text(json.dumps(categories))
    (folder / "annotations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in records))
    return folder


def make_reference(folder, categories=CATEGORIES, records=RECORDS, **options):
    return prepare_reference(
        write_split(folder / "split", categories, records), folder / "ref", skip=SKIP, **options
    )


def write_json(path, content):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def package_files(content=None):
    content = good_document() if content is None else content
    return {"predictions.json": json.dumps(content).encode(), **PACKAGE_FILES}


def write_zip(path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            archive.writestr(name, content)
    return path


def write_folder(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
