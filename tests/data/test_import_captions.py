import json
import zlib

import pytest

from tests.data.helpers import make_images, problems, records, verdicts, written


def test_both_flickr30k_samples(run_import, tmp_path, shared_data):
    folder = shared_data / "sources/flickr30k"
    lines = (folder / "results_20130124_excerpt.token").read_text().splitlines()
    make_images(tmp_path / "images", {line.partition("#")[0] for line in lines})
    found = records(run_import("flickr30k", "--captions", folder / "results_20130124_excerpt.token"))
    assert [text for record in found.values() for text in record.captions] == [
        line.split("\t")[1] for line in lines
    ]
    found = records(
        run_import("flickr30k", "--captions", folder / "dataset_flickr30k_excerpt.json", "--overwrite")
    )
    assert [len(record.captions) for record in found.values()] == [5]


@pytest.mark.parametrize(
    "text",
    [
        '1.jpg#0\t2 dogs , "Rex" too',
        '1.jpg#0\t2 dogs , "Rex" too\tchecked',
        'image_name| comment_number| comment\n1.jpg| 0| 2 dogs , "Rex" too',
        'image,caption\r\n1.jpg,"2 dogs , ""Rex"" too"\r\n',
        'caption;image\n"2 dogs , ""Rex"" too";1.jpg',
        'image,split,caption,\n1.jpg,train,"2 dogs , ""Rex"" too",',
        "raw\tfilename\n['2 dogs , \"Rex\" too']\t1.jpg",
        '\ufeff"1.JPG#0";"2 dogs , ""Rex"" too"',
    ],
)
def test_flickr30k_exports(run_import, tmp_path, text):
    make_images(tmp_path / "images", ["1.jpg"])
    out = run_import("flickr30k", "--captions", written(tmp_path / "c.txt", text))
    assert records(out)["1"].captions == ['2 dogs , "Rex" too']


@pytest.mark.parametrize("layout", ["img2dataset", "checksum", "from 0", "from 1"])
def test_conceptual_captions_pairs_each_download_with_its_row(run_import, tmp_path, shared_data, layout):
    path = shared_data / "sources/conceptual_captions/Validation_GCC-1.1.0-Validation.tsv"
    expected = {}
    for row, (caption, url) in enumerate(line.split("\t") for line in path.read_text().splitlines()):
        name = {
            "img2dataset": f"00000/{999 - row:09}.jpg",
            "checksum": f"{row}_{zlib.crc32(url.encode())}",
            "from 0": f"{row}.jpg",
            "from 1": f"{row + 1:08}.jpg",
        }[layout]
        if row % 10:  # Many links are dead.
            make_images(tmp_path / "images", [name], (8, 8))
            expected[f"images/{name}"] = [caption]
            if layout == "img2dataset":
                written((tmp_path / "images" / name).with_suffix(".json"), {"url": url})
    options = ["--captions", path]
    if layout.startswith("from"):
        assert "--first-row" in run_import("conceptual-captions", *options, status=2)
        options += ["--first-row", layout[-1]]
    out = run_import("conceptual-captions", *options)
    assert {record.image: record.captions for record in records(out).values()} == expected
    assert problems(out) == {"missing image, left out": 20}


def test_a_broken_row_never_shifts_numbered_images(run_import, tmp_path):
    make_images(tmp_path / "images", ["0.jpg", "1.jpg", "2.jpg"])
    path = written(tmp_path / "c.tsv", 'a\thttp://x/a\n"b\nb"\thttp://x/b\nc\thttp://x/c')
    assert "line 2" in run_import("conceptual-captions", "--captions", path, "--first-row", 0, status=2)


def test_the_challenges_own_files(run_import, tmp_path):
    make_images(tmp_path / "images", ["a.jpg", "b.jpg", "c.jpg", "x/d.jpg"])
    files = {
        "train_tag_quality": [
            {"image": "a.jpg", "target": "quality: blur, Motion blur | scene: none | event: none"},
            {"image": "c.jpg", "target": "quality: blurry | scene: none | event: none"},
            {"image": "c.jpg", "target": "blur"},
        ],
        "train_tag_event": [
            {
                "image_path": "a.jpg",
                "namespace": "event",
                "target": "quality: none | scene: none | event: none",
            },
            {
                "path": "/data/x/d.jpg",
                "namespace": "scene",
                "target": "quality: noise | scene: beach | event: none",
            },
        ],
        "train_caption": [
            {"image_fname": "b.jpg", "target": "One.", "all_captions": ["One.", "scene: two"]},
            {"image": "a.jpg", "caption": "Three."},
            {"target": "No image."},
        ],
    }
    paths = [
        written(tmp_path / f"{name}.jsonl", "\n".join(map(json.dumps, rows))) for name, rows in files.items()
    ]
    out = run_import("mumu", *paths)
    found = records(out)
    assert {name: (record.tags, record.captions) for name, record in found.items()} == {
        "a": ({"quality": ["blur", "motion_blur"], "event": []}, ["Three."]),
        "d": ({"scene": ["beach"]}, None),
        "b": (None, ["One.", "scene: two"]),
    }
    assert len(verdicts(found["a"])) == 28 and problems(out) == {"unreadable row, left out": 3}
