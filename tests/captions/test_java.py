"""Java missing, killed or hung, and the places that scoring has to run in."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mumu_scoring.captions import compiler, unavailable_engines
from mumu_scoring.common.errors import OrganizerError
from tests.captions.support import RULES, contents, prepare, score

REFERENCES = [["A secret dog runs."], ["Two secret cats sleep."]]
CANDIDATES = ["A dog runs.", "Two cats sleep."]


@pytest.fixture(scope="module")
def folder(java, tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("captions"), REFERENCES)


@pytest.fixture(scope="module")
def expected(folder):
    return score(folder, CANDIDATES).per_image["cider"].tolist()


@pytest.fixture
def nothing_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))
    compiler._private_folder.cache_clear()
    return tmp_path / "cache"


def test_no_java(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("MUMU_JAVA", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    for call in (lambda: score(folder, CANDIDATES), lambda: prepare(tmp_path / "new", REFERENCES)):
        with pytest.raises(OrganizerError, match="Install Java 17"):
            call()
    assert not (tmp_path / "new").exists()
    assert sorted(unavailable_engines(RULES, skip=("clipscore",))) == ["java", "spice"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("cat; kill -9 $$", "killed by signal 9"),
        ("cat >&2; exit 137", "killed by signal 9"),
        ("cat; exit 3", "ran out of memory"),
        ("cat; echo No heap >&2; exit 1", r"exit status 1 \(No heap\)"),
        ("read line; echo = $line; exit 0", "stopped early"),
        ("read line; echo = $line; printf '= two secret'", "stopped early"),
    ],
)
def test_a_dying_java_is_named_and_tells_no_reference(folder, fake_java, tmp_path, capfd, script, message):
    fake_java(script)
    with pytest.raises(OrganizerError, match=message) as raised:
        prepare(tmp_path / "new", REFERENCES)
    assert "secret" not in str(raised.value) + "".join(capfd.readouterr())


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_a_hung_java_is_stopped_at_the_deadline(folder, fake_java, engine):
    fake_java("sleep 600")
    with pytest.raises(OrganizerError, match="did not finish before the deadline"):
        score(folder, CANDIDATES, engine=engine, deadline=time.monotonic() + 0.3)


def test_a_hung_java_and_its_children_are_stopped_without_a_deadline(
    folder, fake_java, tmp_path, monkeypatch
):
    fake_java(f"sleep 600 & echo $! > '{tmp_path}/child'; wait")
    monkeypatch.setenv("MUMU_JAVA_TIMEOUT", "2")
    with pytest.raises(OrganizerError, match="no answer for 2 seconds"):
        score(folder, CANDIDATES)
    child = int((tmp_path / "child").read_text())
    for _ in range(300):
        if not any(p.pid == child and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])):
            return
        time.sleep(0.1)
    pytest.fail("the child is still running")


def test_the_jvms_own_notices_and_a_turkish_locale_change_nothing(folder, expected, monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Xlog:gc -Duser.language=tr -Dfile.encoding=ISO-8859-9")
    assert score(folder, CANDIDATES).per_image["cider"].tolist() == expected


def test_cider_needs_no_compiler(folder, expected, fake_java, nothing_compiled):
    refusal = "echo java.lang.module.FindException: Module jdk.compiler not found; exit 1"
    fake_java(f'case "$*" in *jdk.compiler*) {refusal};; esac; exec "{shutil.which("java")}" "$@"')
    assert score(folder, CANDIDATES).per_image["cider"].tolist() == expected


def test_scoring_needs_no_writable_cache_and_writes_nothing_into_the_folder(
    folder, expected, nothing_compiled
):
    nothing_compiled.write_text("Not even root can write below a file.")
    before = contents(folder), folder.stat().st_mtime_ns
    assert score(folder, CANDIDATES).per_image["cider"].tolist() == expected
    assert (contents(folder), folder.stat().st_mtime_ns) == before


@pytest.mark.slow
def test_twice_at_once_on_a_cold_cache_and_again_on_a_damaged_one(folder, expected, nothing_compiled):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: score(folder, CANDIDATES), range(2)))
    [compiled] = nothing_compiled.rglob("*.class")
    whole = compiled.read_bytes()
    compiled.write_bytes(whole[:100])
    results.append(score(folder, CANDIDATES))
    assert [result.per_image["cider"].tolist() for result in results] == [expected] * 3
    assert compiled.read_bytes() == whole
