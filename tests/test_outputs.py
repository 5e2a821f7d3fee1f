"""Walks every command that writes where the user says. A new one fails here until it has a row."""

import errno
import json
import os
import re
import shutil
import socket
from pathlib import Path

import filelock
import pytest
import typer
from PIL import Image

from mumu.cli import _build_app, main
from mumu_data import make_demo
from tests.scoring.test_plumbing import file_size_limit

OUTPUT_FLAGS = ("--out", "--draw")

REFUSAL = re.compile("Name (another|a f)|must (lie outside|name a)|not written by MUMU")
RELEASED = Path(__file__).parent / "compatibility" / "v1"

# Arguments that are good enough to reach the output. Paths are those of RELEASED, and of `files` below.
ARGUMENTS = {
    "ablate": "--challenge challenge",
    "bundle": "--challenge challenge --rules rules.yaml --references references",
    "bundle downloads": "--challenge challenge",
    "bundle try": "submission.zip submission.zip",
    "codabench pull": "--phase 1 --url http://127.0.0.1:{port}",
    "codabench score": "1 --challenge challenge --url http://127.0.0.1:{port}",
    "data demo": "--train-images 8 --eval-images 6",
    "data import folders": "--images photos",
    "data mappings": "",
    "data show": "split",
    "data split": "split --overwrite --key challenge.key",
    "demo": "",
    "evaluate": "run --data split --skip spice,clipscore",
    "export": "run --images split",
    "finals": "submission.zip --challenge challenge --rules rules.yaml --no-sandbox",
    "label": "split --boxes run",
    "pack": "--run run --images split",
    "predict": "run photos",
    "prepare": "split --skip spice,clipscore",
    "publish": "ranking --draft",
    "qa report": "qa",
    "qa run": "mmlu-pro --samples --model any --api-url http://127.0.0.1:{port}",
    "qa score": "mmmu-pro qa",
    "rank": "submission.zip --reference reference",
    "reproduce": "submission.zip --images split --no-sandbox",
    "score": "submission.zip --reference reference --skip spice,clipscore",
    "train": "--data split --model run/base",
    "tune": "run --data split --skip spice,clipscore",
    "validate": "submission.zip --fix",
}
# These finish within seconds, so they also write over their own output.
QUICK = {
    "bundle downloads": "out",
    "data demo": "out",
    "data import folders": "out",
    "data show": "out.html",
    "prepare": "out",
    "publish": "out",
    "qa report": "out.html",
    "qa score": "out.json",
    "score": "out",
    "validate": "out.zip",
}
# A user's files that have the names by which MUMU's outputs could be recognised.
LOOKALIKES = """reference.json import.json challenge.json split.json run.json scores.json details.json
ranking.json verdict.json result.json trial.json evaluation.json index.html inference.py README.md
validation.zip 1.zip 1.json predictions.json ablation.md bundle.zip notes.txt"""


def writing_commands(command, name=""):
    flags = [flag for option in command.params for flag in option.opts if flag in OUTPUT_FLAGS]
    if flags:
        yield name.strip(), (command, flags[0])
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from writing_commands(subcommand, f"{name} {child}")


COMMANDS = dict(writing_commands(typer.main.get_command(_build_app(None))))


def arguments_of(name):
    if name.startswith("data import ") and name not in ARGUMENTS:
        # The importers share their output, which is checked before any label is read.
        required = [each for each in COMMANDS[name][0].params if each.required and each.name != "images"]
        given = [f"{each.opts[0] * each.opts[0].startswith('-')} rules.yaml" for each in required]
        return " ".join(["--images photos", *given, "--instances rules.yaml" * name.endswith(" coco")])
    assert name in ARGUMENTS, f"Add `mumu {name}` to ARGUMENTS, and write its output through common.outputs."
    return ARGUMENTS[name]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    for name in ("split", "reference", "results", "run", "qa"):
        shutil.copytree(RELEASED / name, folder / name)
    shutil.copytree(Path(__file__).parent / "ranking" / "first_release", folder / "ranking")
    shutil.copy(RELEASED / "submission.zip", folder)
    make_demo(folder / "challenge", train_images=8, eval_images=6)
    (folder / "rules.yaml").write_text("weights: {tagging: 0.5, detection: 0.5, captioning: 0}")
    (folder / "photos" / "forest").mkdir(parents=True)
    Image.new("RGB", (64, 64), "green").save(folder / "photos" / "forest" / "a.jpg")
    return folder


@pytest.fixture
def call(files, tmp_path, monkeypatch, capsys):
    """call(command, out) runs in a copy of the files, and returns the exit status and the messages."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    monkeypatch.setenv("CODABENCH_TOKEN", "none")
    # A port of this test's own, which takes no connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        def run(name, out, *more):
            arguments = arguments_of(name).format(port=closed.getsockname()[1]).split()
            with pytest.raises(SystemExit) as stop:
                main([*name.split(), *arguments, *more, COMMANDS[name][1], str(out)])
            return stop.value.code, capsys.readouterr().err

        yield run


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def is_kept(before):
    return all(path.is_file() and path.read_bytes() == content for path, content in before.items())


def marked(names):
    heavy = ("ablate", "demo", "evaluate", "export", "label", "pack", "predict", "train", "tune")
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in heavy)) for name in names]


@pytest.mark.parametrize("name", marked(COMMANDS))
def test_a_users_files_are_never_replaced(call, name):
    Path("mine").mkdir()
    for lookalike in LOOKALIKES.split():
        Path("mine", lookalike).write_text(json.dumps({"title": "mine"}))
    before = contents()
    inputs = [word for word in arguments_of(name).split() if Path(word).is_file()]
    for out in (
        "mine",
        "mine/bundle.zip",
        "mine/index.html",
        "split/categories.json",
        *["submission.zip"] * (name != "pack"),  # pack wrote that one.
        *inputs,
    ):
        status, messages = call(name, out)
        assert is_kept(before), out
        assert status == 2 and REFUSAL.search(messages), (
            out,
            messages,
        )
    assert contents() == before


@pytest.mark.parametrize("name", marked(COMMANDS))
def test_a_second_writer_is_refused(call, name, monkeypatch):
    def held_by_another(lock, **options):
        raise filelock.Timeout(lock.lock_file)

    monkeypatch.setattr(filelock.FileLock, "acquire", held_by_another)
    before = contents()
    status, messages = call(name, QUICK.get(name, "out"))
    assert status == 2 and "Another process is writing" in messages, messages
    assert contents() == before


@pytest.mark.parametrize("name", QUICK)
def test_an_output_replaces_its_own_kind_and_keeps_notes(call, name, java):
    out = Path(QUICK[name])
    assert call(name, out)[0] == 0
    assert call(name, out)[0] == 0
    if out.is_dir():
        (out / "notes.txt").write_text("mine")
        status, messages = call(name, out)
        assert (out / "notes.txt").read_text() == "mine"
        assert status == 0 or "notes.txt" in messages


@pytest.mark.parametrize(("name", "out"), [("prepare", "reference"), ("score", "results")])
def test_outputs_of_the_first_release_are_recognised(call, name, out, java):
    before = contents(out)
    assert call(name, out)[0] == 0
    assert not is_kept(before)


@pytest.mark.parametrize(
    "error", [RecursionError(), EOFError(), BrokenPipeError(32, "Broken pipe"), MemoryError()]
)
def test_no_fault_of_ours_exits_with_1(call, monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("mumu_scoring.job.run_scoring", fail)
    status, messages = call("score", "out")
    assert status == 2 and "Error: " in messages


SMALL = {"train": ("--config=florence2-tiny", "--set=train.steps=1", "--set=train.batch_size=2"), "pack": ()}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("limit", [100, 2**15])
def test_a_limit_on_file_size_gives_one_line(call, name, limit):
    with file_size_limit(limit):
        status, messages = call(name, "out", *SMALL[name])
    assert status == 2 and "Traceback" not in messages, messages
    assert os.strerror(errno.EFBIG) in messages.splitlines()[-1]
    assert not list(Path().rglob("*.partial"))
    if name == "train":
        assert call(name, "out", *SMALL[name])[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("device", ["The GPU", "This machine"])
def test_running_out_of_memory_gives_one_line(call, monkeypatch, name, device):
    import torch

    def encode(model, pixels):
        if device == "The GPU":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr("mumu_baseline.runtime.models.UnifiedModel.encode", encode)
    status, messages = call(name, "out", *SMALL[name])
    assert status == 2 and "Traceback" not in messages, messages
    assert messages.splitlines()[-1].startswith(f"Error: {device} ran out of memory.")
