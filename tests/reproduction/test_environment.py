"""requirements.txt, and the environment that is built from it. The index is a folder that the test fills."""

import zipfile

import pytest

from mumu.reproduce import environment
from mumu.reproduce.requirements import read_requirements
from tests.reproduction.stand_ins import PLAIN_MODEL, levels, message, predictions_of, rerun, write_package


@pytest.mark.parametrize(
    ("line", "kept", "is_noted"),
    [
        ("torch >= 2.1, <3  # why", ["torch>=2.1,<3"], False),
        ("a[b,c]==1.* ; python_version < '3.12'", ["a[b,c]==1.*; python_version < '3.12'"], False),
        ("a==1 \\\n  --hash=sha256:00 \\\n  --hash=sha256:11", ["a==1"], False),
        ("torch==2.6.0+cu124", ["torch==2.6.0"], True),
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
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_package_names_reach_the_installer(tmp_path, line, kept, is_noted, encoding):
    (tmp_path / "p/more").mkdir(parents=True)
    (tmp_path / "outside.txt").write_text("outside")
    (tmp_path / "p/more/inner.txt").write_text("inner")
    (tmp_path / "p/requirements.txt").write_text(f"# Ours\n\n{line}\n", encoding, newline="\r\n")
    found = read_requirements(tmp_path / "p")
    assert (found.lines, bool(found.notes)) == (kept, is_noted)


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
    package = write_package(
        tmp_path / "p", images, files={"inference.py": code, "requirements.txt": "teamlib==1"}
    )
    assert rerun(package, images, python=None, sandbox=True, sample=1).run.answered_images == 1
    assert (tmp_path / "p-out/rerun/output.log").read_text().startswith("installed [None, None]")
    assert not (index / "mark").exists()


def test_requirements_that_cannot_be_installed_go_to_the_jury(tmp_path, images, index):
    verdict = rerun(
        write_package(tmp_path / "p", images, files={"requirements.txt": "teamlib==2"}), images, python=None
    )
    assert levels(verdict) == {"environment_failed": "review"}
    assert "--python" in message(verdict, "environment_failed")
    assert "teamlib" in message(verdict, "environment_failed")
