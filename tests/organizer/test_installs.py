"""MUMU outside its checkout: from a wheel, from a git URL, and as the worker's environment."""

import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from mumu.bundle import try_bundle
from tests.organizer.helpers import QUICK, read_zip, run, uv

REPOSITORY = Path(__file__).resolve().parents[2]
DOWNLOAD_VARIABLES = (
    "SSL_",
    "PIP_",
    "XDG_CACHE",
    "HOME",
    "PATH",
    "http_proxy",
    "https_proxy",
    "no_proxy",
)


@pytest.fixture(scope="module")
def source(tmp_path_factory, need):
    """A repository with one commit, of the files that git would take from this checkout."""
    need((REPOSITORY / ".git").exists(), "this is not a git checkout")
    folder = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).stdout
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
    for arguments in (["init", "--template="], ["add", "."], ["commit", "-m", "Copy the checkout"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source archive, so that a file missing there shows too."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, source)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_a_git_url_installs_the_files_of_the_wheel(wheel, source, tmp_path):
    requirement = f"mumu @ git+{source.as_uri()}"
    uv("pip", "install", "--python", sys.executable, "--target", tmp_path, "--no-deps", requirement)
    files = {name: content for name, content in read_zip(wheel).items() if not name.endswith("/RECORD")}
    assert "mumu/files/competition.yaml" in files
    assert [name for name, content in files.items() if (tmp_path / name).read_bytes() != content] == []


@pytest.mark.slow
def test_an_install_trains_packs_scores_and_bundles(wheel, source, java, tmp_path, monkeypatch):
    # Otherwise every command would compile torch and transformers again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    environment = tmp_path / "environment"
    uv("venv", "--python", sys.executable, environment)
    uv("pip", "install", "--python", environment, f"mumu[baseline] @ {wheel.as_uri()}")
    (tmp_path / "rules.json").write_text(json.dumps(QUICK))
    for command in (
        "data demo --out data --train-images 24 --eval-images 4",
        "train --config florence2-tiny --data data/train --out run --set train.steps=2",
        "pack --run run --images data/validation --out upload.zip --zip",
        "bundle --challenge data --rules rules.json --out bundle.zip",
        "score upload.zip --reference outputs/references/validation --out scored",
        "bundle try bundle.zip upload.zip --out tried",
    ):
        run(environment / "bin" / "mumu", *command.split(), cwd=tmp_path)
    scored, tried = (
        json.loads((tmp_path / name / "scores.json").read_text()) for name in ("scored", "tried")
    )
    assert tried == scored
    assert "final" in tried
    kit = {
        f"starting_kit/{path.relative_to(source / 'starting_kit')}"
        for path in source.glob("starting_kit/**/*.*")
    }
    assert kit <= set(read_zip(tmp_path / "bundle.zip"))


@pytest.mark.slow
def test_the_workers_script_makes_an_environment_that_scores(wheel, bundle, uploads, tmp_path, monkeypatch):
    """The extras, CoreNLP and the image-text model take gigabytes, so this leaves them out."""
    clean = {name: value for name, value in os.environ.items() if name.startswith(DOWNLOAD_VARIABLES)}
    clean |= {"EXTRAS": "", "PYTHON": sys.executable, "PIP_COMPILE": "0"}
    prefix = tmp_path / "the worker"
    run(
        "sh",
        REPOSITORY / "worker" / "setup.sh",
        prefix,
        wheel,
        "--skip",
        "spice,clipscore",
        env=clean,
        cwd=tmp_path,
    )

    python = prefix / "venv" / "bin" / "python"
    assert "No module named" in run(python, "-c", "import mumu_scoring", cwd=tmp_path, status=1).stderr
    installed = run(python, "-m", "pip", "freeze").stdout.lower().replace("_", "-").split()
    pinned = (REPOSITORY / "constraints.txt").read_text().replace("ruamel-yaml", "ruamel.yaml").split()
    assert installed and set(installed) <= set(pinned)
    monkeypatch.setenv("MUMU_CACHE", str(prefix / "cache"))
    monkeypatch.setenv("HF_HOME", str(prefix / "huggingface"))
    trial = try_bundle(bundle, uploads["public_test"], phase="public_test", python=python)
    assert trial.exit_status == 0, trial.jobs


def test_the_dockerfile_points_at_the_folders_that_the_script_fills():
    dockerfile = (REPOSITORY / "worker" / "Dockerfile").read_text()
    script = (REPOSITORY / "worker" / "setup.sh").read_text()
    prefix = re.search(r"worker/setup\.sh (\S+)", dockerfile)[1]
    filled = re.findall(r"(MUMU_CACHE|HF_HOME)=\$prefix(\S+)", script)
    assert len(filled) == 2
    for variable, folder in [*filled, ("PATH", "/venv/bin")]:
        assert f"{variable}={prefix}{folder}" in dockerfile


def test_dockers_build_context_holds_what_the_wheel_needs_and_nothing_else():
    lines = (REPOSITORY / "worker/Dockerfile.dockerignore").read_text().splitlines()
    allowed = tuple(line[1:] for line in lines if line.startswith("!"))
    wheel = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"][
        "wheel"
    ]
    assert lines[1] == "*"
    assert [
        path for path in (*wheel["packages"], *wheel["force-include"]) if not path.startswith(allowed)
    ] == []
