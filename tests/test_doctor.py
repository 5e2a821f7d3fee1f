import copy
import dataclasses
import shutil

import pytest
import torch

from mumu import cli
from mumu.doctor import checks, comparing
from mumu_baseline import devices, load_config
from mumu_baseline.data import batches
from mumu_baseline.training.trainer import Trainer
from mumu_scoring import MumuError, load_rules
from mumu_scoring.captions.clip_models import is_downloaded
from mumu_scoring.rules import rules_with
from tests.baseline.helpers import needs_gpu
from tests.conftest import REPOSITORY

pytestmark = pytest.mark.slow


def findings(config, rules=None):
    return {finding.subject: finding for finding in checks.examine(rules or load_rules(), lambda: config)}


def clip_rules(**keys):
    return rules_with({"captioning": {"clip": keys}})


def test_each_lack_comes_with_its_remedy(monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=64 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(batches, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "_driver_lists_gpu", lambda: True)
    for name in ("PATH", "HOME", "MUMU_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("MUMU_JAVA", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    remedies = {
        "Java": "apt install default-jdk-headless",
        "CoreNLP": "mumu setup",
        "CLIP": "mumu setup",
        "Base model": "Florence-2-base, google/siglip-base-patch16-224. `mumu train` downloads",
        "bubblewrap": "install bubblewrap",
        "Shared memory": "8 workers need 243 MB",
        "Disk": "0.1 GB free",
        "GPU": "+cu126 --index-url",
    }
    report = findings(load_config())
    assert report.keys() == remedies.keys()
    for subject, remedy in remedies.items():
        assert not report[subject].works and remedy in report[subject].text, report[subject]


def test_what_is_there_is_ready(tmp_path, java):
    (tmp_path / "config.json").touch()
    config = load_config("florence2-tiny", model=str(tmp_path))
    rules = clip_rules(library="transformers", model=str(tmp_path), pretrained=None)
    assert not findings(config, rules)["Base model"].works
    assert not is_downloaded(clip_rules(pretrained=str(tmp_path / "model.safetensors")).captioning.clip)
    (tmp_path / "model.safetensors").touch()
    report = findings(config, rules)
    assert all(report[subject].works for subject in ("Java", "CLIP", "Base model", "Shared memory"))
    assert is_downloaded(clip_rules(pretrained=str(tmp_path / "model.safetensors")).captioning.clip)


def test_a_card_that_is_too_old_is_found_by_running_on_it(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nMore words")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "describe_device", lambda device: "Tesla P100")
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(MumuError, match=r"Tesla P100: CUDA error: no kernel image is available\. .*cu126"):
        checks.usable_gpu()


def test_the_manual_installs_the_pinned_version():
    assert devices.older_build() in (REPOSITORY / "docs/participate/gpus.md").read_text()


def test_two_trials_of_the_default_job_agree_and_each_kind_of_drift_is_found(monkeypatch, tmp_path):
    """With a GPU, the second trial runs there. Without one, it is a CPU's bfloat16."""
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path))
    monkeypatch.setattr("mumu_baseline.runtime.models.cpu.has_bfloat16", lambda: True)
    trainers, fit = [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda self: trainers.append(self) or fit(self))
    first, second = comparing.run_trials()
    (trainer,) = trainers
    assert trainer.accelerator.mixed_precision in ("bf16", "fp16") and trainer.config.workers == 2
    assert any("lora_B" in name and value.any() for name, value in trainer.model.named_parameters())
    assert set(trainer.history.best.box_sources) == {"head", "generated", "fused"}
    assert (len(second.losses), len(second.results)) == (4, 4)
    assert all(row.agrees for row in comparing.differences(first, second))

    drifted = copy.deepcopy(second)
    drifted.losses[3]["tags"] += 0.1 * sum(drifted.losses[3].values())
    result = drifted.results[2]
    result.tag_probabilities[min(result.tag_probabilities)] += 0.002
    result.detections[0].score += 0.002
    drifted.results[2] = dataclasses.replace(result, caption=f"{result.caption} too")
    assert not any(row.agrees for row in comparing.differences(first, drifted))


def test_without_a_gpu_there_is_a_report_and_no_comparison(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(MumuError, match="nothing to compare"):
        cli.run(["doctor", "--gpu", "--config=florence2-tiny"])
    printed = capsys.readouterr().out
    assert "Base model: ready" in printed and "GPU: NOT READY" in printed


@needs_gpu
def test_a_gpu_agrees_with_the_cpu(mumu):
    assert "The devices agree." in mumu("doctor", "--gpu").stdout
