"""Answers and data as people keep them."""

import base64
import gzip
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from mumu_scoring.common.errors import MumuError
from mumu_tracks import SAMPLES, Generation, Variant, run_track, score_all, score_answers
from mumu_tracks.files.pictures import Picture
from mumu_tracks.files.records import read_record_files
from tests.tracks.helpers import ScriptedModel, mmlu_rows, read_lines, sample_rows, write_lines

ANSWERS = [row | {"model_outputs": "一\u2028the answer is (A)"} for row in mmlu_rows(8)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ANSWERS)


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def saved(content, name="answers"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


FORMS = {
    "lines": LINES,
    "windows": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "utf-16": LINES.encode("utf-16"),
    "array with strays": json.dumps([*ANSWERS, "total"], indent=1),
    "gzip": gzip.compress(LINES.encode()),
    "zip": zipped(
        {"a/b/m.jsonl.gz": gzip.compress(LINES.encode()), "__MACOSX/a/._m.json": b"\0\5", "a/x.txt": ""}
    ),
    "a file for each category": zipped(
        {
            "m/law_result.json": json.dumps(ANSWERS[:3]),
            "m/law_summary.json": '{"law": {"corr": 1}}',
            "m/computer science_result.json": json.dumps(
                [r | {"category": "computer science"} for r in ANSWERS[3:]]
            ),
        }
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_same_counts_and_stays_as_it_is(form):
    path = saved(FORMS[form])
    before = path.read_bytes()
    result = score_answers("mmlu-pro", path)
    assert (result.total, result.correct, result.unparsed) == (8, 2, 0)
    assert (path.read_bytes(), list(Path().iterdir())) == (before, [path])


def test_two_models_are_two_results():
    path = saved(zipped({"one/law.json": LINES, "two/law.json": LINES}))
    assert [result.total for result in score_all("mmlu-pro", path)] == [8, 8]
    with pytest.raises(MumuError, match="2 runs, which are never merged"):
        score_answers("mmlu-pro", path)


def test_a_last_line_that_was_cut_short_is_reported(qa):
    printed = qa("score", "mmlu-pro", saved(LINES[:-20])).out
    assert "line 8, the last, was cut short" in printed
    assert "PARTIAL: 7 of 12,032" in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + LINES, 'line 9 repeats the id "0" of answers, line 1'),
        (LINES[:-20] + "\n" + LINES, "line 8 is not valid JSON"),
        (LINES + '{"question_id": 99, "response": "A"}', r'line 9 has an unknown id.*"99"'),
        (LINES[:-2] + ",}\n", "line 8 is not valid JSON"),
        (LINES[:-1] + ",\n", "line 8 is not valid JSON"),
        (LINES + '{"response": "A"}', "line 9 has no `id`"),
        (LINES.replace("model_outputs", "output"), "line 1 has no `response`"),
        (LINES.replace('"w"', '"v"'), "other options than the data for 8 of 8"),
        (json.dumps(ANSWERS)[:-9], "cut short"),
        (gzip.compress(LINES.encode())[:-30], "damaged, cut short"),
        (FORMS["zip"][:-30], "damaged, cut short"),
        (LINES.replace("\u2028", "").encode("gbk") + b"\xff\n", "not valid UTF-8"),
        ("", "holds no answers"),
        ('{"id": "test_Art_1", "options": "[1]", "response": "A"}', "Grade it as mmmu-pro"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and len(value) < 60 else "",
)
def test_faults_name_their_place(content, message):
    data = write_lines(Path("test.jsonl"), mmlu_rows(8))
    with pytest.raises(MumuError, match=message):
        score_answers("mmlu-pro", saved(content), data=data)


def test_a_cut_anywhere_in_the_last_line_loses_only_that_line():
    last = json.dumps(
        {"id": 2, "a": {"b": [-1.5e3, None, True]}, "response": '答 {"x}\\'}, ensure_ascii=False
    ).encode()
    for length in range(1, len(last)):
        (file,) = read_record_files(saved(b'{"id": 1}\n' + last[:length]))
        assert ([record.values for record in file.records], file.cut_short) == ([{"id": 1}], True)


def test_unpacking_has_a_limit():
    with pytest.raises(MumuError, match="over the limit of 1 MB"):
        list(read_record_files(saved(gzip.compress(b" " * (2 << 20))), 1 << 20))


def test_an_error_object_is_unparsed_counted_apart_and_never_guessed():
    rows = [row | {"response": {"error": "Answer: A"}} for row in mmlu_rows(40)]
    result = score_answers("mmlu-pro", write_lines(Path("a.jsonl"), rows), guess_seed=1)
    assert (result.correct, result.unparsed, result.errors, result.accuracy_of_answered) == (0, 40, 40, None)


def write_hub_copy(folder):
    """MMMU-Pro's samples as its hub keeps them: a folder for each setting, and images inside Parquet."""
    for name, setting in (("standard10", "standard (10 options)"), ("vision", "vision")):
        rows = sample_rows(f"mmmu-pro/{name}")
        for row in rows:
            for column in (column for column in row if column.startswith("image") and row[column]):
                row[column] = {"bytes": (SAMPLES / "mmmu-pro" / row[column]).read_bytes(), "path": "x.png"}
        (folder / setting).mkdir(parents=True)
        table = pyarrow.Table.from_pylist(rows)
        for shard, part in enumerate((table[:1], table[1:])):
            pyarrow.parquet.write_table(
                part, folder / setting / f"test-0000{shard}.parquet", row_group_size=2
            )


def sent(data, **options):
    model = ScriptedModel("A")
    result = run_track("mmmu-pro", model, data=data, out=f"run{len(list(Path().iterdir()))}", **options)
    parts = [part if isinstance(part, str) else part.data_uri() for p in model.prompts for part in p.parts]
    return parts, result.context


def test_parquet_asks_what_json_lines_ask(tmp_path):
    write_hub_copy(tmp_path / "copy")
    assert sent(tmp_path / "copy")[0] == sent(SAMPLES)[0]
    assert sent(tmp_path / "copy/vision")[0] == sent(SAMPLES, variant=Variant(setting="vision"))[0]


def test_a_hub_data_set_comes_with_its_revision(tmp_path, monkeypatch):
    commit, repository = "0123456789" * 4, tmp_path / "hub/datasets--MMMU--MMMU_Pro"
    write_hub_copy(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    data = sent(None)[1].data
    assert (data.source, data.revision, data.questions) == ("hf:MMMU/MMMU_Pro", commit, 4)
    with pytest.raises(MumuError, match=r"(?s)Cannot fetch TIGER-Lab/MMLU-Pro from Hugging Face.*--samples"):
        run_track("mmlu-pro", ScriptedModel("A"))


class ModelScopeStandIn(BaseHTTPRequestHandler):
    """The two calls that ModelScope's client makes: the list of files, and a file."""

    def do_GET(self):
        buffer = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(sample_rows("cmmu/val")), buffer)
        content = buffer.getvalue()
        if self.path.startswith("/api/v1/datasets/evalscope/CMMU/repo/tree"):
            files = [{"Path": "data/val-00000-of-00001.parquet", "Type": "blob", "Size": len(content)}]
            content = json.dumps({"Code": 200, "Data": {"Files": files}}).encode()
        elif "FilePath=" not in self.path:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def test_cmmu_comes_through_modelscopes_client(mumu, tmp_path):
    answers = write_lines(Path("a.jsonl"), [{"id": "mumu-sample_biology", "response": "答案：B"}])
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelScopeStandIn) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"MODELSCOPE_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        settings |= dict.fromkeys(("MODELSCOPE_CACHE", "MODELSCOPE_HOME"), str(tmp_path / "hub"))
        printed = mumu("qa", "score", "cmmu", answers, "--data", "evalscope/CMMU", "--json", env=settings)
        hub.shutdown()
    result = json.loads(printed.stdout)
    data = result["context"]["data"]
    assert (result["correct"], data["source"], data["revision"]) == (1, "modelscope:evalscope/CMMU", "master")


@pytest.mark.parametrize(
    ("track", "data", "setting", "message"),
    [
        ("mmmu-pro", "mmmu-pro/standard10.jsonl", "standard4", "of the setting"),
        ("mmmu-pro", "mmmu-pro/standard4.jsonl", "standard10", "of the setting"),
        ("mmmu-pro", "mmmu-pro/standard10.jsonl", "vision", "of the setting"),
        ("mmmu-pro", "cmmu/val.jsonl", None, "looks like a row of CMMU"),
        ("cmmu", "cmmu/nothing.jsonl", None, "does not exist"),
        ("cmmu", "cmmu", "vision", "--setting does not apply to CMMU"),
    ],
)
def test_data_that_does_not_fit_is_refused(track, data, setting, message):
    with pytest.raises(MumuError, match=message):
        run_track(track, ScriptedModel("A"), data=SAMPLES / data, variant=Variant(setting=setting))


def test_the_original_cmmu_data_and_a_missing_image(tmp_path):
    rows = [row for row in sample_rows("cmmu/val") if row["options"]][:2]
    for row in rows:
        row |= {"answer": row["answer"][0], "images": [f"val/{row.pop('image')}"]}
    write_lines(tmp_path / "CMMU/val/biology.jsonl", rows)
    (tmp_path / "CMMU/val/images").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "CMMU/val/images/chemistry.png")
    model = ScriptedModel(lambda prompt: prompt.parts[1].image() and "答案：AC")
    result = run_track("cmmu", model, data=tmp_path / "CMMU")
    assert (result.correct, result.errors) == (1, 1)
    assert 'no file "val/images/biology.png"' in read_lines(result.source)[0]["response"]["error"]


def test_a_transparent_drawing_is_sent_on_white():
    encoded = io.BytesIO()
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(encoded, "PNG")
    uri = Picture(base64.b64encode(encoded.getvalue()).decode(), Path(), "here").data_uri()
    assert Picture(uri, Path(), "here").image().getpixel((0, 0)) == (255, 255, 255)
    assert Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).mode == "RGB"


def test_limits_are_for_each_subject_and_a_run_can_grow():
    model = ScriptedModel("A")
    totals = []
    for options in ({"limit": 1, "subsets": ["Physics"]}, {"limit": 0.5}, {}, {}):
        result = run_track("mmlu-pro", model, data=SAMPLES, **options)
        totals.append((result.total, result.partial, len(model.prompts)))
    assert totals == [(1, True, 1), (4, True, 4), (6, False, 6), (6, False, 6)]
    assert result.samples


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"generation": Generation(max_tokens=9)}, "max_tokens was 256 and is now 9"),
        ({"variant": Variant(tools=False)}, "tools was True and is now False"),
        ({"model": ScriptedModel("A", "other")}, "model was scripted and is now other"),
        ({"data": "more.jsonl"}, "data checksum was"),
        ({"out": "."}, "Name another place"),
    ],
)
def test_changed_settings_are_refused_and_nothing_is_lost(change, message):
    write_lines(Path("more.jsonl"), mmlu_rows(5))
    options = {
        "model": ScriptedModel("A"),
        "data": write_lines(Path("test.jsonl"), mmlu_rows(4)),
        "out": "run",
    }
    run_track("mmlu-pro", **options)
    before = {path: path.read_bytes() for path in Path("run").glob("*.json*")}
    with pytest.raises(MumuError, match=message):
        run_track("mmlu-pro", **options | change)
    assert {path: path.read_bytes() for path in Path("run").glob("*.json*")} == before


def test_a_run_of_a_later_release_is_refused():
    run_track("mmlu-pro", ScriptedModel("A"), data=SAMPLES, out="run")
    Path("run/run.json").write_text(json.dumps({"format_version": 2, "track": "mmlu-pro"}))
    with pytest.raises(MumuError, match="Upgrade MUMU"):
        score_answers("mmlu-pro", "run")


def test_an_answer_whose_right_option_has_moved_is_not_graded_by_the_new_letter():
    data = write_lines(Path("test.jsonl"), mmlu_rows(8))
    answers = [row | {"response": "The answer is (A)."} for row in mmlu_rows(8)]
    answers[0]["options"] = ["x", "w", "y", "z"]
    answers[4]["options"] = ["w (spelt otherwise)", "x", "y", "z"]
    result = score_answers("mmlu-pro", write_lines(Path("a.jsonl"), answers), data=data)
    assert (result.correct, result.total, result.partial) == (1, 7, True)
    assert result.notes[0].endswith("has: 2. Left out, because the right option has another letter: 1.")
