"""`predict_package`, and the sandbox on hosts that are not ready for it."""

import os

import pytest

from mumu_ingestion import sandbox
from mumu_ingestion.errors import PredictorError, RunError
from mumu_ingestion.predicting import predict_package
from tests.reproduction.stand_ins import write_package


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_a_strangers_code_reaches_the_users_files_only_without_the_sandbox(
    tmp_path, images, is_sandboxed, monkeypatch, bubblewrap
):
    monkeypatch.setenv("USERS_TOKEN", "made-up")
    (tmp_path / "diary.txt").write_text("private")
    body = f"""
        def predict(self, path):
            if "img1" in path:
                os._exit(3)
            (HERE / "mark").touch()
            reached = map(os.path.exists, ({str(tmp_path / "diary.txt")!r}, HERE / "link"))
            return [*reached, "USERS_TOKEN" in os.environ]
    """
    package = write_package(tmp_path / "p", images, body)
    (package / "link").symlink_to(tmp_path / "diary.txt")
    options = {} if is_sandboxed else {"sandbox": False}
    first, fault, last = predict_package(package, sorted(images.rglob("*.jpg"))[:3], **options)
    assert first == last == [not is_sandboxed] * 3
    assert (package / "mark").exists() != is_sandboxed
    assert isinstance(fault, PredictorError)
    assert "status 3" in str(fault)


def test_a_predictor_that_cannot_be_loaded_raises(tmp_path, images):
    package = write_package(tmp_path / "p", images, after="import not_installed")
    with pytest.raises(PredictorError, match=r"could not be loaded.*not_installed"):
        list(predict_package(package, images.rglob("*.jpg"), sandbox=False))


@pytest.mark.parametrize(
    ("is_installed", "apparmor", "remedy"),
    [(False, "0", "apt install bubblewrap"), (True, "0", "containers"), (True, "1", "apparmor_parser")],
)
def test_without_a_sandbox_nothing_runs_and_the_remedy_comes_first(
    tmp_path, images, monkeypatch, is_installed, apparmor, remedy
):
    if is_installed:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'setting up uid map: Permission denied' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    (tmp_path / "switch").write_text(f"{apparmor}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sandbox, "_APPARMOR_SWITCH", tmp_path / "switch")
    package = write_package(tmp_path / "p", images, after=f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(RunError, match=f"(?s){remedy}.*--no-sandbox"):
        list(predict_package(package, images.rglob("*.jpg")))
    assert not (tmp_path / "ran").exists()


def test_a_gpu_whose_device_appears_with_the_first_cuda_program_is_visible(
    tmp_path, images, monkeypatch, bubblewrap
):
    device = tmp_path / "nvidia-uvm"
    monkeypatch.setattr(sandbox, "_DEVICES", tmp_path)
    monkeypatch.setattr(sandbox, "_START_CUDA", f"open({os.fspath(device)!r}, 'w')")
    monkeypatch.setattr(sandbox, "_gpu_devices", sandbox._gpu_devices.__wrapped__)
    body = f"def predict(self, path): return os.path.exists({os.fspath(device)!r})"
    package = write_package(tmp_path / "p", images, body)
    assert list(predict_package(package, [images / "images/img0.jpg"])) == [True]
