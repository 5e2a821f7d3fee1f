"""MUMU outside its checkout: from a wheel with each extra, from a git URL, and on the worker."""

import importlib.metadata
import json
import os
import re
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from packaging.requirements import Requirement
from scipy.io import savemat

from mumu.bundle import try_bundle
from tests.baseline.helpers import save_tiny_encoder
from tests.organizer.helpers import QUICK, read_zip, run, uv
from tests.tracks.helpers import ChatServer, completion, sample_rows

REPOSITORY = Path(__file__).resolve().parents[2]
STORED = REPOSITORY / "tests/compatibility/v1"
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


def required_distributions(distribution, extras, seen):
    """Each (name, extra) that installing it brings, at the versions of this environment."""
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            needed = importlib.metadata.distribution(requirement.name)
            if new := {(needed.name, extra) for extra in ("", *requirement.extras)} - seen:
                seen |= new
                required_distributions(needed, ["", *requirement.extras], seen)
    return seen


@pytest.fixture
def install(wheel, tmp_path):
    """install("qa") gives the `mumu` of a new environment with the wheel and only what that extra requires.

    The requirements are linked from this environment, since compiling torch again takes a minute.
    """

    def with_extras(*extras):
        environment = tmp_path / "environment"
        uv("venv", "--python", sys.executable, environment)
        uv("pip", "install", "--python", environment, "--no-deps", wheel)
        site = next(environment.glob("lib/*/site-packages"))
        mumu = importlib.metadata.PathDistribution(next(site.glob("mumu-*.dist-info")))
        for name in {name for name, _ in required_distributions(mumu, ["", *extras], set())}:
            for entry in {file.parts[0] for file in importlib.metadata.files(name)} - {"..", "__pycache__"}:
                if not (site / entry).exists():
                    (site / entry).symlink_to(Path(sysconfig.get_path("purelib"), entry))
        return lambda *arguments, **options: run(
            environment / "bin/mumu", *arguments, cwd=tmp_path, **options
        )

    return with_extras


def read_scores(folder):
    return json.loads((folder / "scores.json").read_text())


SCORE_STORED = "score", STORED / "submission.zip", "--reference", STORED / "reference", "--out", "scored"


@pytest.mark.slow
def test_the_base_install_scores_and_names_the_extra_that_a_command_needs(install, java, tmp_path):
    mumu = install()
    mumu(*SCORE_STORED, "--skip", "spice,clipscore")
    assert read_scores(tmp_path / "scored")["cider"] == read_scores(STORED / "results")["cider"]
    assert "mumu[baseline]" in mumu("predict", STORED / "box.zip", STORED / "split", status=2).stderr
    assert "mumu[baseline]" in mumu("train", "--config", "mobile", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "options", "metric"),
    [
        ("clip", "--skip spice", "clipscore"),
        ("audit", "--skip spice,clipscore --engine reference", "detection"),
    ],
)
def test_an_extra_for_scoring_is_enough(install, extra, options, metric, java, tmp_path):
    install(extra)(*SCORE_STORED, *options.split())
    expected = read_scores(STORED / "results")[metric]
    assert read_scores(tmp_path / "scored")[metric] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_data_extra_reads_matlab_files(install, tmp_path):
    names = sorted(path.name for path in (STORED / "demo/train/images").iterdir())
    (tmp_path / "Data").mkdir()
    savemat(tmp_path / "Data/AllImages_release.mat", {"AllImages_release": np.array(names, object)[:, None]})
    savemat(tmp_path / "Data/AllMOS_release.mat", {"AllMOS_release": [np.linspace(10, 90, len(names))]})
    images = STORED / "demo/train/images"
    install("data")(
        "data", "import", "live-challenge", "--images", images, "--scores", "Data", "--out", "live"
    )
    assert "quality_good" in (tmp_path / "live/annotations.jsonl").read_text()


@pytest.mark.slow
def test_the_qa_extra_asks_an_endpoint_about_parquet_files(install, tmp_path):
    (tmp_path / "questions").mkdir()
    for name in ("test", "validation"):
        table = pyarrow.Table.from_pylist(sample_rows(f"mmlu-pro/{name}"))
        pyarrow.parquet.write_table(table, tmp_path / f"questions/{name}-00000-of-00001.parquet")
    with ChatServer(lambda text, tries: completion("A")) as server:
        options = "--model", "any", "--api-url", server.url, "--data", "questions", "--no-tools", "--json"
        result = json.loads(install("qa")("qa", "run", "mmlu-pro", *options).stdout)
        server.shutdown()
    assert (result["total"], result["unparsed"]) == (len(sample_rows("mmlu-pro/test")), 0)


@pytest.mark.slow
def test_the_onnx_extra_runs_an_export(install, tmp_path):
    printed = install("onnx")("predict", STORED / "export.zip", STORED / "split", "--json").stdout
    assert json.loads((STORED / "predictions/mobile_run.json").read_text())[0]["caption"] in printed


@pytest.mark.slow
def test_the_baseline_extra_trains_with_siglip_packs_scores_and_bundles(install, source, java, tmp_path):
    mumu = install("baseline")
    (tmp_path / "rules.json").write_text(json.dumps(QUICK))
    save_tiny_encoder(tmp_path / "encoder", "vit")
    small = "--set model.image_size=64 --set heads.box.general_names=false --set train.steps=2 --batch-size 2"
    for command in (
        "data demo --out data --train-images 24 --eval-images 4",
        f"train --config mobile --model encoder --data data/train --out run {small}",
        "pack --run run --images data/validation --out upload.zip --zip",
        "bundle --challenge data --rules rules.json --out bundle.zip",
        "score upload.zip --reference outputs/references/validation --out scored",
        "bundle try bundle.zip upload.zip --out tried",
    ):
        mumu(*command.split(), env=os.environ | {"MUMU_CACHE": str(tmp_path / "cache")})
    assert read_scores(tmp_path / "tried") == read_scores(tmp_path / "scored")
    assert "final" in read_scores(tmp_path / "tried")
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
