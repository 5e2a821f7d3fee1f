import errno
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from mumu_scoring import MumuError
from mumu_scoring.common import fingerprints
from mumu_scoring.common.cache import cache_entry, cached_file, cached_folder
from mumu_scoring.common.fingerprints import MISSING, file_fingerprints, fingerprint
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.split import Record, load_split, write_split_files


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read, where even new files are remembered."""
    names, file_digest = [], fingerprints.file_digest
    monkeypatch.setattr(
        fingerprints, "file_digest", lambda path: names.append(path.name) or file_digest(path)
    )
    monkeypatch.setattr(fingerprints, "_MIN_AGE_NS", 0)
    return names


def replace_in_disguise(path):
    """Other content, in the same inode, with the same size and date."""
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"?" * status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def make_split(folder):
    folder.mkdir()
    for name in "ab":
        (folder / f"{name}.jpg").write_text(name)
    write_split_files(folder, [], [Record(name, f"{name}.jpg", 1, 1) for name in "ab"])
    return folder


@pytest.mark.parametrize("size", [10, 2**20])
def test_a_file_of_the_same_size_and_date_is_noticed(tmp_path, reads, size):
    (path := tmp_path / "weights").write_bytes(bytes(size))
    assert fingerprint(path) == hashlib.sha256(bytes(size)).hexdigest()
    replace_in_disguise(path)
    assert fingerprint(path) == hashlib.sha256(b"?" * size).hexdigest()
    assert fingerprint(tmp_path / "nothing") == MISSING


@pytest.mark.parametrize("of", [fingerprint, lambda folder: load_split(folder).fingerprint()])
def test_only_content_counts_and_only_changed_files_are_read(tmp_path, reads, of):
    folder = make_split(tmp_path / "train")
    before = of(folder)
    (folder / ".DS_Store").write_text("litter")
    assert of(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)) == before
    reads.clear()
    assert (of(folder), reads) == (before, [])
    replace_in_disguise(folder / "b.jpg")
    other_image = of(folder)
    assert reads == ["b.jpg"]
    (folder / "categories.json").write_text('[{"name": "dog"}]')
    other_labels = of(folder)
    (folder / "a.jpg").rename(folder / "c.jpg")
    assert len({before, other_image, other_labels, of(folder)}) == 4


def test_a_file_that_was_just_written_is_not_remembered(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MIN_AGE_NS", 10**12)
    (path := tmp_path / "new").write_text("a")
    assert list(file_fingerprints([path])) == list(file_fingerprints([path]))
    assert reads == ["new", "new"]


def test_fingerprints_need_no_working_cache(tmp_path, cache, reads):
    folder = make_split(tmp_path / "train")
    cache.write_text("a file in the way")
    expected = fingerprint(folder)
    cache.unlink()
    cache.mkdir()
    (cache / "fingerprints.sqlite").write_text("damaged" * 100)
    assert fingerprint(folder) == fingerprint(folder) == expected
    reads.clear()
    assert (fingerprint(folder), reads) == (expected, [])


def test_a_second_writer_waits_and_uses_the_first_one_s_work(cache):
    started = threading.Event()

    def write_slowly(scratch):
        started.set()
        time.sleep(0.2)
        scratch.write_text("first")

    first = threading.Thread(target=cached_file, args=(cache / "entry", write_slowly))
    first.start()
    started.wait()
    assert cached_file(cache / "entry", lambda scratch: scratch.write_text("second")).read_text() == "first"
    first.join()


def test_leftovers_of_a_kill_go_and_those_of_a_live_writer_stay(cache):
    program = (
        "import os, pathlib, sys; from mumu_scoring.common.cache import cached_folder; "
        "cached_folder(pathlib.Path(sys.argv[1]), lambda scratch: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", program, cache / "killed"]).returncode == -signal.SIGKILL
    assert list(cache.glob("*.partial"))

    def write(scratch):
        cached_file(cache / "other", lambda file: file.write_text("x"))
        (scratch / "file").write_text("y")

    assert (cached_folder(cache / "live", write) / "file").read_text() == "y"
    (cache / "live" / ".file.0123abcd.partial").touch()
    with cache_entry(cache / "live"):
        pass
    assert sorted(path.name for path in cache.rglob("*")) == ["file", "live", "other"]


def test_a_full_cache_disk_is_not_blamed_on_the_output(tmp_path, cache):
    with (
        pytest.raises(MumuError, match=r"No space left.*set MUMU_CACHE") as raised,
        write_output(tmp_path / "results", FolderKind("results")),
        cache_entry(cache / "entry"),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert str(cache) in str(raised.value) and "results" not in str(raised.value)
