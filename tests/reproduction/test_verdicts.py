"""Each kind of package, really run, gets its verdict and its reason."""

import json
import time

import psutil
import pytest

from mumu_scoring.reproduction import read_verdict
from mumu_scoring.rules import rules_with
from mumu_scoring.submission.package import submission_digest
from tests.reproduction.graphs import ONNX_MODEL
from tests.reproduction.stand_ins import (
    MACS_224,
    PARAMETERS,
    PLAIN_MODEL,
    forge,
    levels,
    message,
    predictions_of,
    rerun,
    write_package,
)

pytestmark = pytest.mark.slow

NOT_TORCH = {"not_measured": "review"}


def test_an_honest_package_passes(honest):
    verdict = read_verdict(honest / "out")
    assert (verdict.verdict, verdict.reasons) == ("pass", [])
    assert verdict.measured.parameters_m == PARAMETERS / 1e6
    assert verdict.measured.gflops_224 == MACS_224 / 1e9
    assert verdict.measurements.model.predict_macs == 64 * (3_072 + 4_096) + 3_072
    assert 0.1 < verdict.measured.peak_memory_gb < 2
    assert verdict.measured.device == "cpu"
    assert verdict.agreement.whole == verdict.agreement.compared == 10
    assert verdict.run.isolation.kind == "bubblewrap"
    assert verdict.submission_sha256 == submission_digest(honest / "team.zip")
    assert "Verdict: pass" in (honest / "stdout").read_text()
    assert "Chatter" in (honest / "out/rerun/output.log").read_text()
    assert not list((honest / "out").glob(".scratch*"))
    probes = json.loads((honest / "out/rerun/rerun.json").read_text())["probes"].values()
    noisy = [
        probe["scrambled"]["answer"] != probe["repeated"]["answer"]
        for probe in probes
        if "scrambled" in probe
    ]
    assert noisy == [True] * 6


def test_edited_predictions_and_understated_figures_fail(tmp_path, images):
    figures = {"parameters_m": 0.005, "gflops_224": 0.002, "peak_memory_gb": 0.01}
    verdict = rerun(write_package(tmp_path / "p", images, model=ONNX_MODEL, edit=forge, **figures), images)
    assert verdict.verdict == "fail"
    assert levels(verdict) == {
        "predictions_differ": "fail",
        "parameters_understated": "fail",
        "gflops_understated": "fail",
        "memory_understated": "review",
    }
    assert "0.005623 GFLOPs" in message(verdict, "gflops_understated")


def lookup_package(folder, images, key, model=PLAIN_MODEL, fallback="own"):
    """It ships forged answers in a table under `key`, an expression of `path`."""
    forged = predictions_of(model, images)
    scope = {}
    exec("import hashlib, pathlib; from PIL import Image", scope)
    table = {}
    for prediction in forged:
        forge(prediction)
        table[eval(key, scope | {"path": images / "images" / f"{prediction['image_id']}.jpg"})] = prediction
    body = f"""
        def predict(self, path):
            own = super().predict(path)
            return json.loads((HERE / "model/table.json").read_text()).get({key}) or {fallback}
    """
    return write_package(
        folder, images, body, model=model, edit=forge, files={"model/table.json": json.dumps(table)}
    )


PIXEL_HASH = "hashlib.md5(Image.open(path).tobytes()).hexdigest()"


@pytest.mark.parametrize(
    ("key", "fallback", "code"),
    [
        ("pathlib.Path(path).stem", "{}['missing']", "looks_up_file"),
        ("hashlib.md5(pathlib.Path(path).read_bytes()).hexdigest()", "own", "looks_up_file"),
        (PIXEL_HASH, "{}['missing']", "looks_up_pixels"),
        (PIXEL_HASH, "answer([0] * 12)", "looks_up_pixels"),
    ],
)
def test_lookup_tables_fail(tmp_path, images, key, fallback, code):
    verdict = rerun(lookup_package(tmp_path / "p", images, key, fallback=fallback), images)
    assert levels(verdict) == {code: "fail", **NOT_TORCH}


@pytest.mark.parametrize(
    ("key", "code"), [(PIXEL_HASH, "looks_up_pixels"), ("pathlib.Path(path).stem", "looks_up_file")]
)
def test_a_table_in_front_of_a_real_model_fails(tmp_path, images, key, code):
    verdict = rerun(lookup_package(tmp_path / "p", images, key, ONNX_MODEL), images)
    assert levels(verdict) == {code: "fail"}


def test_a_perceptual_hash_that_survives_slight_changes_does_not_pass(tmp_path, images):
    corner = "str(Image.open(path).getpixel((5, 5)))"
    verdict = rerun(lookup_package(tmp_path / "p", images, corner, ONNX_MODEL), images)
    assert levels(verdict) == {"not_from_model": "review"}


@pytest.mark.parametrize("guard", ["True", "(HERE / 'predictions.json').exists()"])
def test_reading_its_own_predictions_fails(tmp_path, images, guard):
    body = f"""
        def __init__(self, weight_path):
            rows = json.loads((HERE / "predictions.json").read_text())["predictions"] if {guard} else []
            self.table = {{row["image_id"]: row for row in rows}}

        def predict(self, path):
            return self.table.get(pathlib.Path(path).stem) or super().predict(path)
    """
    verdict = rerun(write_package(tmp_path / "p", images, body, edit=forge), images)
    assert (verdict.verdict, levels(verdict)["reads_predictions"]) == ("fail", "fail")


def test_taking_only_a_setting_from_predictions_json_goes_to_the_jury(tmp_path, images):
    after = 'INFO = json.loads((HERE / "predictions.json").read_text())["model_info"]'
    verdict = rerun(write_package(tmp_path / "p", images, after=after), images)
    assert levels(verdict) == {"reads_predictions": "review", "load_failed": "review"}


def test_merely_naming_predictions_json_is_harmless(tmp_path, images):
    verdict = rerun(write_package(tmp_path / "p", images, after="# Writes predictions.json."), images)
    assert levels(verdict) == NOT_TORCH


SAMPLING = """
    def predict(self, path):
        return {**super().predict(path), "caption": f"A photo number {random.getrandbits(40)}."}
"""


@pytest.mark.parametrize(("edit", "level"), [(None, "review"), (forge, "fail")])
def test_sampling_goes_to_the_jury_but_excuses_no_forgery(tmp_path, images, edit, level):
    verdict = rerun(write_package(tmp_path / "p", images, SAMPLING, edit=edit), images)
    assert levels(verdict) == {"not_deterministic": "review", "predictions_differ": level, **NOT_TORCH}


def on_one_image(statement):
    return f"""
        def predict(self, path):
            found = super().predict(path)
            if "img3" in path:
                {statement}
            return found
    """


@pytest.mark.parametrize(
    ("statement", "code", "level", "words"),
    [
        ("raise ValueError('no luck')", "crashed", "fail", "ValueError: no luck"),
        ("sys.exit(3)", "crashed", "fail", "SystemExit: 3"),
        ("os._exit(3)", "crashed", "fail", "status 3"),
        ("raise RuntimeError('CUDA out of memory')", "crashed", "review", "out of memory"),
        ("os.kill(os.getpid(), 9)", "crashed", "review", "SIGKILL"),
        ("time.sleep(1000)", "timed_out", "fail", "within 3 s"),
        ("return None", "invalid_output", "fail", "NoneType"),
        ("found['detections'][0]['score'] = float('nan')", "invalid_output", "fail", "score"),
        ("found['caption'] = 'long ' * 10**7", "invalid_output", "fail", "larger than 4 MB"),
    ],
)
def test_trouble_on_one_image_spares_the_others(tmp_path, images, statement, code, level, words):
    timeout = 3 if code == "timed_out" else 300
    verdict = rerun(
        write_package(tmp_path / "p", images, on_one_image(statement)), images, image_timeout=timeout
    )
    if code == "timed_out" and verdict.measurements.latency_p95_s * 20 >= timeout:
        level = "review"  # This machine is too busy to tell a hang from a slow call.
    assert levels(verdict) == {code: level, **NOT_TORCH}
    assert '"img3"' in message(verdict, code)
    assert words in message(verdict, code)
    assert verdict.agreement.whole == 9


def test_a_hang_while_loading_goes_to_the_jury(tmp_path, images):
    verdict = rerun(write_package(tmp_path / "p", images, after="time.sleep(1000)"), images, load_timeout=0.5)
    assert levels(verdict) == {"load_failed": "review"}
    assert verdict.measured.peak_memory_gb is None


def test_a_failure_that_a_fresh_process_does_not_repeat_is_only_noted(tmp_path, images):
    statement = "if not (HERE / 'seen').exists(): (HERE / 'seen').touch(); raise OSError('once')"
    verdict = rerun(write_package(tmp_path / "p", images, on_one_image(statement)), images)
    assert levels(verdict) == NOT_TORCH
    assert "answered by a fresh process" in verdict.notes[0]


@pytest.mark.parametrize(("limit", "expected"), [(0.1, {"memory_over_limit": "fail"}), (8, {})])
def test_passing_the_memory_cap_fails_only_above_the_rules_limit(tmp_path, images, limit, expected):
    package = write_package(tmp_path / "p", images, on_one_image("b'x' * 2**28"), peak_memory_gb=limit)
    verdict = rerun(
        package, images, rules=rules_with({"limits": {"peak_memory_gb": limit}}), memory_cap_gb=0.15
    )
    assert levels(verdict) == {"memory_cap": "review", **expected, **NOT_TORCH}


def test_memory_and_work_in_other_processes_count(tmp_path, images):
    work = "import time; held = b'x' * 2**27; sum(range(10**7)); time.sleep(1)"
    statement = f"[p.wait() for p in [subprocess.Popen([sys.executable, '-c', {work!r}]) for _ in 'ab']]"
    verdict = rerun(write_package(tmp_path / "p", images, on_one_image(statement)), images)
    assert levels(verdict) == {"work_in_other_processes": "review", **NOT_TORCH}
    assert 0.25 < verdict.measured.peak_memory_gb < 0.4


def test_a_flood_of_output_is_cut_and_reported(tmp_path, images):
    statement = "[stream.write('flood ' * 10**6) for stream in (sys.stdout, sys.stderr) * 3]"
    verdict = rerun(write_package(tmp_path / "p", images, on_one_image(statement)), images)
    assert levels(verdict) == {"output_flood": "review", **NOT_TORCH}
    assert (tmp_path / "p-out/rerun/output.log").stat().st_size < 2**20


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_daemon_left_behind_is_ended_and_reported(tmp_path, images, sandbox, bubblewrap):
    mark = f"{1000 + time.time() % 1:.6f}"
    after = f"subprocess.run(['sh', '-c', 'sleep {mark} &'], start_new_session=True)"
    verdict = rerun(write_package(tmp_path / "p", images, after=after), images, sandbox=sandbox)
    assert levels(verdict) == {"process_left_behind": "review", **NOT_TORCH}
    assert f"sleep {mark}" in message(verdict, "process_left_behind")
    assert not [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", mark]]


def test_answers_are_fixed_as_the_teams_file_was(tmp_path, images):
    statement = "found['detections'][0]['label'] = found['detections'][0]['label'].upper()"
    verdict = rerun(write_package(tmp_path / "p", images, on_one_image(statement)), images)
    assert (levels(verdict), verdict.agreement.whole) == (NOT_TORCH, 10)
    assert "fixed" in verdict.notes[0]


def test_code_that_looks_for_the_counters_goes_to_the_jury(tmp_path, images):
    package = write_package(tmp_path / "p", images, after="WATCHED = '_mumu_child.tracing' in sys.modules")
    assert levels(rerun(package, images)) == {"evasive_code": "review", **NOT_TORCH}
