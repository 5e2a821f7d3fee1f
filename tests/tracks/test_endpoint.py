"""Runs against a server on loopback that misbehaves."""

import email.utils
import json
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from mumu_scoring.common.errors import MumuError
from mumu_tracks import SAMPLES, EndpointModel, Generation, Prompt, Reply, run_track, score_answers
from mumu_tracks.models import endpoint
from tests.tracks.helpers import (
    DROP,
    ScriptedModel,
    completion,
    mmlu_rows,
    read_lines,
    wait_until,
    write_lines,
)

TROUBLES = [
    (429, {"error": "slow down"}, {"Retry-After": "0"}),
    (500, {"error": "oops"}, {}),
    completion(""),
    DROP,
    (200, b"", {}),
    (200, {"choices": []}, {}),
    (200, b'{"choices": [', {"Content-Length": 500}),
    (502, b"<html>Bad gateway</html>", {}),
]


def number(text):
    return int(re.search(r"Q(\d+)\.", text)[1])


def right_answer(text):
    call = {"name": "answer", "arguments": json.dumps({"answer": "ABCD"[number(text) % 4]})}
    return completion(tool_calls=[{"id": "1", "type": "function", "function": call}])


def ask(server, **options):
    return EndpointModel("m", server.url, **options).ask(Prompt(("Q0.",)), Generation())


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "test.jsonl", mmlu_rows(40))


def test_every_trouble_is_retried_with_growing_waits(serve, waits):
    server = serve(lambda text, tries: TROUBLES[tries - 1] if tries <= len(TROUBLES) else completion("B"))
    assert ask(server) == Reply("B")
    assert len(waits) == len(TROUBLES)
    assert waits[:6] == sorted(waits[:6])
    assert waits[0] <= 0.5 < 15 <= waits[-1] <= 30


@pytest.mark.parametrize("form", ["seconds", "milliseconds", "date"])
def test_retry_after_is_honoured(serve, waits, form):
    headers = {
        "seconds": {"Retry-After": 600},
        "milliseconds": {"retry-after-ms": 600_000},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 600, usegmt=True)},
    }[form]
    assert ask(serve(lambda text, tries: (503, {}, headers) if tries == 1 else completion("A"))) == Reply("A")
    assert waits == [pytest.approx(600, abs=100 if form == "date" else 0)]


def test_a_reply_that_ran_out_of_tokens_is_an_answer(serve):
    assert ask(serve(lambda text, tries: completion(None, "length"))) == Reply("", truncated=True)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_troubles_and_a_stop_lose_no_answer_and_repeat_none(serve, data, waits, stop):
    given, held, release = Counter(), [], threading.Event()

    def respond(text, tries):
        if tries == 1 and number(text) % 2:
            return TROUBLES[number(text) // 2 % len(TROUBLES)]
        if number(text) >= 20 and not release.is_set():
            held.append(text)
            release.wait()
            if stop == signal.SIGKILL:
                return DROP
        given[number(text)] += 1
        return right_answer(text)

    server = serve(respond)
    options = ["--model", "m", "--api-url", server.url, "--data", data, "--out", "run", "--workers", "6"]
    command = [sys.executable, "-m", "mumu", "qa", "run", "mmlu-pro", *options]
    # A shell starts its background jobs with Ctrl-C ignored, and a child would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    with process:
        try:
            wait_until(lambda: len(held) == 6 or process.poll() is not None)
            with pytest.raises(MumuError, match="Another process"):
                run_track("mmlu-pro", EndpointModel("m", server.url), data=data, out="run")
            process.send_signal(stop)
            said = process.stderr.readline()
        finally:
            release.set()
        said += process.stderr.read()
    answers = Path("run/m_mmlu-pro_tool.jsonl")
    if stop == signal.SIGKILL:
        assert len(read_lines(answers)) == 20
        with answers.open("ab") as file:
            file.write('{"question_id": 20, "response": "答'.encode()[:-1])
    else:
        assert (process.returncode, len(read_lines(answers))) == (130, 26), said

    result = run_track("mmlu-pro", EndpointModel("m", server.url), data=data, out="run")
    assert (result.correct, result.errors, result.partial) == (40, 0, False)
    assert given == Counter(range(40))
    assert [row["question_id"] for row in read_lines(answers)] == list(range(40))


def test_a_failed_request_stays_an_error_until_it_is_retried(qa, serve, data, waits):
    broken = {3: (500, {}, {}), 5: (400, {"error": "too long"}, {}), 7: completion(" ")}
    server = serve(lambda text, tries: broken.get(number(text)) or right_answer(text))
    command = (
        "run",
        "mmlu-pro",
        "--model",
        "m",
        "--api-url",
        server.url,
        "--data",
        data,
        "--retries",
        1,
        "--json",
    )
    printed = qa(*command, status=2)
    result = json.loads(printed.out)
    assert (result["correct"], result["errors"], result["partial"]) == (37, 3, True)
    assert result["accuracy_of_answered"] == 1
    assert "FAILED REQUESTS: 3" in printed.err
    assert "too long" in read_lines(result["source"])[5]["response"]["error"]
    assert len(server.requests) == 42

    broken.clear()
    result = json.loads(qa(*command).out)
    assert (result["correct"], result["errors"], result["partial"], len(server.requests)) == (
        40,
        0,
        False,
        45,
    )


def test_a_stretch_of_refused_questions_does_not_stop_the_run(serve, data):
    server = serve(lambda text, tries: (400, {}, {}) if 5 <= number(text) < 35 else right_answer(text))
    for _ in range(2):
        result = run_track("mmlu-pro", EndpointModel("m", server.url, workers=1), data=data)
        assert (result.correct, result.errors) == (10, 30)


def test_workers_ask_at_the_same_time(serve, data):
    together = threading.Barrier(20, timeout=120)

    def respond(text, tries):
        together.wait()
        return right_answer(text)

    model = EndpointModel("m", serve(respond).url, workers=20, retries=0)
    assert run_track("mmlu-pro", model, data=data).correct == 40


@pytest.mark.parametrize(
    ("response", "advice"),
    [
        ((401, {}, {}), "MUMU_API_KEY"),
        ((429, {"error": {"code": "insufficient_quota"}}, {}), "out of credit"),
        ((404, {}, {}), "usually ends in /v1"),
        ((307, {}, {"Location": "/elsewhere"}), "--api-url"),
        ((400, {"error": '"auto" tool choice requires a flag'}, {}), "--no-tools"),
        ((429, {}, {"Retry-After": 7200}), "120 minutes"),
        ((500, {}, {}), "10 failures in a row"),
    ],
)
def test_a_hopeless_run_stops_early(serve, data, waits, response, advice):
    server = serve(lambda text, tries: response)
    with pytest.raises(MumuError, match=advice):
        run_track("mmlu-pro", EndpointModel("m", server.url, workers=2, retries=1), data=data)
    assert len(server.tries) < 20
    assert {request["path"] for request in server.requests} == {"/v1/chat/completions"}


def test_a_server_that_is_down_is_named_and_the_run_can_start_elsewhere(serve, data, waits):
    down, up = serve(None), serve(lambda text, tries: right_answer(text))
    down.shutdown()
    down.server_close()
    with pytest.raises(MumuError, match=f"Cannot reach {down.url}"):
        run_track("mmlu-pro", EndpointModel("m", down.url), data=data)
    assert run_track("mmlu-pro", EndpointModel("m", up.url), data=data).correct == 40


def test_a_new_address_needs_the_users_word(serve, data):
    first, second = (serve(lambda text, tries: right_answer(text)) for _ in range(2))
    run_track("mmlu-pro", EndpointModel("m", first.url), data=data, limit=30)
    with pytest.raises(MumuError, match="--server-moved"):
        run_track("mmlu-pro", EndpointModel("m", second.url), data=data)
    run_track("mmlu-pro", EndpointModel("m", second.url), data=data, server_moved=True)
    assert len(second.requests) == 10


@pytest.mark.parametrize("by_flag", [True, False])
def test_the_key_is_sent_and_never_kept(qa, serve, data, monkeypatch, by_flag):
    key = "sk-made-up/for-this-test"
    monkeypatch.setenv("MUMU_API_KEY", "other" if by_flag else key + "\n")
    server = serve(lambda text, tries: (400, {"error": f"{key} {key[::-1]}"}, {}))
    url = f"{server.url}/chat/completions?token={key[::-1]}"
    flags = ("--api-key", key) if by_flag else ()
    printed = qa("run", "mmlu-pro", "--model", "m", "--api-url", url, "--data", data, *flags, status=2)
    assert server.requests[0]["headers"]["Authorization"] == f"Bearer {key}"
    assert server.requests[0]["path"].startswith("/v1/chat/completions?token=")
    written = (
        printed.out + printed.err + "".join(path.read_text() for path in Path("outputs").rglob("*.json*"))
    )
    assert "*** ***" in written
    assert key not in written
    assert key[::-1] not in written


@pytest.mark.parametrize("own_key", [None, "for-this-server"])
def test_openai_s_account_is_not_sent_to_another_server(serve, monkeypatch, own_key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "made-up-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: made-up-secret\nX-Gateway: made-up-secret")
    server = serve(lambda text, tries: completion("A"))
    ask(server, api_key=own_key)
    assert "made-up-secret" not in str(server.requests[0]["headers"])
    assert server.requests[0]["headers"].get_all("Authorization") == [f"Bearer {own_key or 'EMPTY'}"]


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com:443/v1/", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.invalid/v1", False),
        ("https://gateway.invalid/api.openai.com/v1", False),
    ],
)
def test_which_addresses_are_openai_s(url, is_openai):
    assert bool(endpoint._OPENAI_URL.match(url)) == is_openai


def test_openai_gets_its_key(serve, monkeypatch):
    server = serve(lambda text, tries: completion("A"))
    monkeypatch.setattr(endpoint, "_OPENAI_URL", re.compile(re.escape(server.url)))
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-secret")
    ask(server)
    assert server.requests[0]["headers"]["Authorization"] == "Bearer made-up-secret"


@pytest.mark.parametrize("ending", ["error", "abort", "insufficient_system_resource"])
def test_a_reply_that_the_server_broke_off_is_asked_again_and_never_graded(serve, data, waits, ending):
    server = serve(lambda text, tries: completion("A", ending if tries <= 2 else "stop"))
    model = EndpointModel("m", server.url, retries=1)
    results = [run_track("mmlu-pro", model, data=data, limit=1) for _ in range(2)]
    assert [(result.correct, result.errors) for result in results] == [(0, 1), (1, 0)]
    stored = write_lines(Path("a.jsonl"), [mmlu_rows(1)[0] | {"response": "A", "finish_reason": ending}])
    assert score_answers("mmlu-pro", stored).errors == 1


def test_running_out_of_credit_stops_the_run_which_then_resumes(serve, data):
    server = serve(
        lambda text, tries: (402, {}, {}) if (number(text), tries) == (5, 1) else right_answer(text)
    )
    model = EndpointModel("m", server.url, workers=1)
    with pytest.raises(MumuError, match="out of credit"):
        run_track("mmlu-pro", model, data=data)
    assert len(server.requests) == 6
    assert (run_track("mmlu-pro", model, data=data).correct, len(server.requests)) == (40, 41)


def test_requests_carry_images_tools_and_settings(serve):
    server = serve(lambda text, tries: completion("A \ud83d"))
    model = EndpointModel("m", server.url, extra_body={"max_tokens": None, "max_completion_tokens": 9})
    result = run_track("cmmu", model, data=SAMPLES, subsets=["geography"], generation=Generation(seed=3))
    run_track("mmlu-pro", model, data=SAMPLES, limit=1)
    seeing, calling = (request["body"] for request in server.requests[:2])
    assert seeing.pop("messages")[0]["content"][1]["image_url"]["url"].startswith(
        "data:image/png;base64,iVBOR"
    )
    assert seeing == {"model": "m", "temperature": 0.0, "seed": 3, "max_completion_tokens": 9}
    assert [tool["function"]["name"] for tool in calling["tools"]] == ["answer"]
    assert read_lines(result.source)[0]["response"] == "A \ud83d"


@pytest.mark.parametrize(
    "url", ["", "127.0.0.1:8000/v1", "http://", "http://127.0.0.1:x", "http://me:pw@127.0.0.1"]
)
def test_a_bad_address_is_refused(url):
    with pytest.raises(MumuError, match="--api-url must"):
        EndpointModel("m", url)


@pytest.fixture
def reasoning_server(serve):
    """Refuses what OpenAI's reasoning models refuse, in their words."""

    def respond(text, tries):
        for field in server.requests[-1]["body"].keys() & {"max_tokens", "temperature", "stop"}:
            return 400, {"error": {"message": f"Unsupported parameter: '{field}' is not supported."}}, {}
        return completion('The answer is (A). {"correct": 1}')

    server = serve(respond)
    return server


def test_the_refusal_of_a_parameter_gives_flags_that_work(qa, reasoning_server):
    command = "run", "mmlu-pro", "--protocol", "cot", "--samples", "--model", "o", "--workers", 1
    command += "--api-url", reasoning_server.url, "--max-tokens", 4096, "--json"
    flags = re.search(r"models\s+need\s+(.*?),\s+and", qa(*command, status=2).err, re.S)[1].split()
    assert len(reasoning_server.requests) == 1
    result = json.loads(qa(*command, *flags).out)
    assert reasoning_server.requests[-1]["body"].keys() == {"model", "messages", "max_completion_tokens"}
    assert result["context"]["generation"] == {"max_tokens": 4096, "temperature": None, "seed": None}
    assert "cannot be dropped" in qa(*command, "--drop-param", "temprature", status=2).err

    run_track("cmmu", ScriptedModel("答案(1): x"), data=SAMPLES, out="run")
    judge = "--judge-model", "o", "--judge-api-url", reasoning_server.url, "--workers", 1
    assert "--judge-drop-param" in qa("score", "cmmu", "run", *judge, status=2).err
    assert "judge o" in qa("score", "cmmu", "run", *judge, *(f.replace("--", "--judge-") for f in flags)).out


def test_a_run_records_the_limit_that_was_sent_and_an_older_one_resumes(serve, data):
    body = {"max_tokens": None, "max_completion_tokens": 4096}
    model = EndpointModel("m", serve(lambda text, tries: right_answer(text)).url, extra_body=body)
    assert (
        "max_tokens 4096" in run_track("mmlu-pro", model, data=data, limit=1, out="r").facts()["Generation"]
    )
    stored = json.loads(Path("r/run.json").read_text())
    assert stored["generation"]["max_tokens"] == 4096
    stored["generation"]["max_tokens"] = 256
    Path("r/run.json").write_text(json.dumps(stored))
    assert run_track("mmlu-pro", model, data=data, limit=2, out="r").correct == 2
