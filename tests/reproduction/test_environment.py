"""requirements.txt, and the environment that is built from it. The index is a folder that the test fills."""

import zipfile

import pytest

from mumu.reproduce import environment
from mumu_scoring import load_rules, validate_submission
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.package import open_package
from mumu_scoring.submission.requirements import read_requirements
from tests.reproduction.stand_ins import PLAIN_MODEL, levels, message, predictions_of, rerun, write_package

GPU_FREEZE = """
nvidia-cublas-cu12==12.1.3.1
nvidia-cuda-runtime-cu12==12.1.105
nvidia-ml-py==12.560.30
nvidia-nvjitlink-cu12==12.1.105
torch==2.5.1+cu121
torchvision==0.20.1+cu121
triton==3.1.0
"""


@pytest.mark.parametrize(
    ("line", "kept", "is_noted"),
    [
        ("torch >= 2.1, <3  # why", ["torch<3,>=2.1"], False),
        ("a[b,c]==1.* ; python_version < '3.12'", ['a[b,c]==1.*; python_version < "3.12"'], False),
        ("a==1 \\\n  --hash=sha256:00 \\\n  --hash=sha256:11", ["a==1"], False),
        ("torch==2.6.0+cu124", ["torch==2.6.0"], True),
        (GPU_FREEZE, ["nvidia-ml-py==12.560.30", "torch==2.5.1", "torchvision==0.20.1"], True),
        ("torch==2.5.1\nnvidia_cudnn_cu11==9.1.0.70\npytorch-triton-rocm==3.1.0", ["torch==2.5.1"], True),
        ("nvidia-cudnn-cu12==9.1.0.70", ["nvidia-cudnn-cu12==9.1.0.70"], False),
        ("numpy @ file:///croot/numpy_1/work", ["numpy"], True),
        ("-r more/inner.txt", ["inner"], False),
        ("-r requirements.txt", [], False),
        ("-r ../outside.txt", [], True),
        ("--no-binary :all:", [], True),
        ("a==1 --config-settings=x", [], True),
        ("--extra-index-url https://example.invalid/simple", [], True),
        ("a @ git+https://example.invalid/a", [], True),
        ("-e .", [], True),
        ("./local", [], True),
        ("local.tar.gz", [], True),
        ("a; os_name != ' --no-binary=a'", [], True),
        ("numpy=2.1.0=py311h1_0\nnumpy-base=2.1.0=py311h2_0", ["numpy==2.1.0"], True),
        ("conda-forge::timm=1.0.9=pyhd8ed1ab_0", ["timm==1.0.9"], False),
        ("pytorch=2.5.1=py3.11_cuda12.4_cudnn9.1.0_0", ["torch==2.5.1"], True),
        ("torch=2.6.0+cu124=pypi_0", ["torch==2.6.0"], True),
        ("pillow      11.0.0    py311h49e9ac3_0    conda-forge", ["pillow==11.0.0"], False),
        ("numpy=2.1\nscipy=1.14.1\nregex=2024*", ["numpy==2.1.*", "scipy==1.14.1", "regex==2024.*"], False),
        ("zlib=1.2.13=h5eee18b_1\npython=3.11.9=h955ad1f_0_cpython\npython=3.11\npython>=3.9", [], True),
        ("@EXPLICIT", [], True),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_package_names_reach_the_installer(tmp_path, line, kept, is_noted, encoding):
    (tmp_path / "p/more").mkdir(parents=True)
    (tmp_path / "outside.txt").write_text("outside")
    (tmp_path / "p/more/inner.txt").write_text("inner")
    (tmp_path / "p/requirements.txt").write_text(f"# Ours\n\n{line}\n", encoding, newline="\r\n")
    found = requirements_of(tmp_path / "p")
    assert (found.lines, bool(found.left_out + found.changed)) == (kept, is_noted)


def requirements_of(folder):
    with open_package(folder, load_rules().upload, Findings()) as package:
        return read_requirements(package)


def test_validate_and_reproduce_read_condas_export_alike(tmp_path, images, shared_data):
    [sample] = (shared_data / "ordinary_files/conda-requirements").iterdir()
    package = write_package(tmp_path / "p", images, files={"requirements.txt": sample.read_text()})
    assert requirements_of(package).lines == ["numpy==2.1.0", "pillow==11.0.0"]
    assert validate_submission(package).warnings == []
    (package / "requirements.txt").write_text("git+https://example.invalid/clip.git")
    [warning] = validate_submission(package).warnings
    assert 'a rerun leaves out "git+https://example.invalid/clip.git"' in str(warning)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """It holds one wheel, whose .pth file leaves a mark if it ever runs outside the sandbox."""
    folder = tmp_path / "index"
    folder.mkdir()
    files = {
        "teamlib.py": "WORD = 'installed'",
        "teamlib.pth": f"import os; os.path.isdir({str(folder)!r}) and open({str(folder / 'mark')!r}, 'w')",
        "teamlib-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: teamlib\nVersion: 1\n",
        "teamlib-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "teamlib-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(folder / "teamlib-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    (tmp_path / "uv.toml").write_text(f"no-index = true\nno-cache = true\nfind-links = ['{folder}']\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_a_fresh_environment_holds_the_requirements_alone(
    tmp_path, images, index, bubblewrap, installer, monkeypatch
):
    if installer == "pip":
        pytest.importorskip("pip")
        monkeypatch.setattr(environment, "_find_uv", lambda: None)
    code = f"""
import importlib.util, teamlib
print(teamlib.WORD, [importlib.util.find_spec(name) for name in ("mumu_scoring", "numpy")])
class UnifiedPredictor:
    def __init__(self, weight_path): pass
    def predict(self, path): return {predictions_of(PLAIN_MODEL, images)[0]!r}
"""
    # Each try takes pip a second, so only uv looks for a line without a wheel.
    lines = "teamlib=1=py_0\nzlib=1.3=h1_0\n" + ("pywin32==306" if installer == "uv" else "")
    package = write_package(tmp_path / "p", images, files={"inference.py": code, "requirements.txt": lines})
    verdict = rerun(package, images, python=None, sandbox=True, sample=1)
    assert verdict.run.answered_images == 1
    assert ("for lack of a wheel: pywin32==306" in verdict.notes[-1]) == (installer == "uv")
    assert (tmp_path / "p-out/rerun/output.log").read_text().startswith("installed [None, None]")
    assert not (index / "mark").exists()


def test_requirements_that_cannot_be_installed_go_to_the_jury(tmp_path, images, index):
    verdict = rerun(
        write_package(tmp_path / "p", images, files={"requirements.txt": "teamlib==2"}), images, python=None
    )
    assert levels(verdict) == {"environment_failed": "review"}
    assert "--python" in message(verdict, "environment_failed")
    assert "teamlib" in message(verdict, "environment_failed")
