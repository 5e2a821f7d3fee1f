import csv
import errno
import os
import resource
import zipfile
from contextlib import contextmanager
from unittest.mock import patch

import pillow_heif
import pytest

from mumu_scoring.common.archives import files_in, write_zip, zip_comment
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import find_images, open_image
from mumu_scoring.common.journal import append_to_journal, read_journal
from mumu_scoring.common.outputs import (
    INVENTORY_FILE,
    FileKind,
    FolderKind,
    SharedFolderKind,
    claim_output,
    head_has,
    json_has,
    write_output,
)
from mumu_scoring.common.tables import csv_writer, markdown_table

PAGE = FileKind("page", lambda path: head_has(path, "ours"))
ALBUM = FolderKind("album", lambda folder: ["album.json"] * json_has(folder / "album.json", "format_version"))
MARKS = SharedFolderKind("marks", lambda folder: json_has(folder / "marks.json", "final"), ("marks.json",))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def write_album(out, kind=ALBUM, inputs=()):
    with write_output(out, kind, inputs) as scratch:
        (scratch / "photos").mkdir()
        (scratch / "photos" / "a.jpg").write_text("a")


def test_a_folder_replaces_only_the_files_of_its_own_kind(tmp_path):
    out = tmp_path / "out"
    write_album(out)
    (out / ".DS_Store").touch()
    write_album(out)
    assert names(tmp_path) == ["out"]
    with pytest.raises(MumuError, match=r"photos/a\.jpg"):
        write_album(out, FolderKind("other"))
    with pytest.raises(MumuError, match="is an input"):
        write_album(out, inputs=[None, out / "photos"])
    (out / "photos" / "mine.jpg").write_text("mine")
    with pytest.raises(MumuError, match=r"holds photos/mine\.jpg, which"):
        write_album(out)
    assert (out / "photos" / "mine.jpg").read_text() == "mine"


@pytest.mark.parametrize("content", ['{"title": 1}', "[1]", "not JSON"])
def test_a_folder_without_an_inventory_is_known_by_its_content(tmp_path, content):
    out = tmp_path / "out"
    out.mkdir()
    (out / "album.json").write_text(content)
    with pytest.raises(MumuError, match=r"album\.json"):
        write_album(out)
    (out / "album.json").write_text('{"format_version": 1}')
    write_album(out)
    assert names(out) == [INVENTORY_FILE, "photos"]


@pytest.mark.parametrize(("kind", "name"), [(PAGE, "out"), (ALBUM, "out/notes.txt")])
def test_a_file_that_arrives_during_the_work_is_kept(tmp_path, kind, name):
    with pytest.raises(MumuError, match="did not write"), write_output(tmp_path / "out", kind):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert (tmp_path / name).read_text() == "mine"


def test_a_shared_folder_minds_only_its_members(tmp_path):
    (tmp_path / "notes.txt").touch()
    with claim_output(tmp_path, MARKS, [tmp_path / "notes.txt"]):
        (tmp_path / "marks.json").write_text('{"mine": 1}')
    assert names(tmp_path) == ["marks.json", "notes.txt"]
    with pytest.raises(MumuError, match=r"marks\.json"), claim_output(tmp_path, MARKS):
        pass


def test_a_second_writer_is_refused_and_only_dead_leftovers_go(tmp_path):
    dead = [".out.0123abcd.partial", ".killed.0123abcd.partial", ".killed.mumu-lock"]
    for name in [*dead, ".download.partial"]:
        (tmp_path / name).touch()
    with write_output(tmp_path / "live", PAGE) as scratch:
        scratch.write_text("ours")
        with pytest.raises(MumuError, match="Another process"), write_output(tmp_path / "live", PAGE):
            pass
        write_album(tmp_path / "out")
    assert names(tmp_path) == [".download.partial", "live", "out"]


def test_work_outlives_a_failure_only(tmp_path):
    with pytest.raises(KeyboardInterrupt), claim_output(tmp_path / "out", PAGE) as output:
        output.work_folder.mkdir()
        raise KeyboardInterrupt
    with claim_output(tmp_path / "out", PAGE) as output:
        assert output.work_folder.is_dir()
    assert not names(tmp_path)


def test_files_get_the_usual_permissions_unless_private(tmp_path):
    (tmp_path / "usual").touch()
    with write_output(tmp_path / "out", ALBUM) as folder, atomic_file(tmp_path / "file") as file:
        (folder / "weights").touch(0o600)
        file.chmod(0o600)
    with atomic_file(tmp_path / "key", private=True) as file:
        file.write_text("secret")
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("usual", "out/weights", "file", "key")]
    assert modes == [modes[0]] * 3 + [0o600]


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Python 3.11 keeps a .pyc that the limit cut short, and every later import of that module fails.
    with patch("sys.dont_write_bytecode", True), patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="1"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "safetensors"])
def test_a_file_size_limit_is_named_whatever_library_meets_it(tmp_path, library):
    import torch
    from safetensors.torch import save_file

    save = {"torch": torch.save, "safetensors": save_file}[library]
    raises = pytest.raises(MumuError, match=f"Cannot write .*out: {os.strerror(errno.EFBIG)}")
    with raises, file_size_limit(1 << 24), atomic_file(tmp_path / "out") as scratch:
        save({"weights": torch.zeros(1 << 23)}, scratch)
    assert not names(tmp_path)


def test_a_journal_goes_on_after_a_torn_line(tmp_path):
    path = tmp_path / "journal"
    assert not list(read_journal(path, list[int]))
    path.write_bytes(b"[1]\n\0\0\0\n[2, ")
    with append_to_journal(path) as append:
        append([3])
        assert list(read_journal(path, list[int])) == [[1], [3]]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_delimiter_makes_a_formula_of_text(tmp_path, delimiter):
    with csv_writer(tmp_path / "table.csv", ["n", "team"]) as write_row:
        for team in ("Ärzte", "x;=1+1;", "=1", "a\t@b", "a\n+1", 'x;"=1'):
            write_row(1, team)
    text = (tmp_path / "table.csv").read_bytes().decode()
    assert text.startswith('\ufeff"n","team"\r\n1,"Ärzte"')
    cells = [cell for row in csv.reader(text.splitlines(), delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


def test_a_markdown_table_keeps_text_as_text():
    assert markdown_table(["a_b"], [["<i>|\n_x_"]]) == "| a_b |\n|---|\n| \\<i\\>\\| \\_x\\_ |"


def test_a_zip_leaves_litter_out(tmp_path):
    (tmp_path / "in" / "__MACOSX").mkdir(parents=True)
    for name in ("a.py", "Thumbs.db", "._a.py", "__MACOSX/a.py", ".env"):
        (tmp_path / "in" / name).touch()
    write_zip(tmp_path / "out.zip", files_in(tmp_path / "in") | {"b": b"bytes"}, comment="kind")
    assert zipfile.ZipFile(tmp_path / "out.zip").namelist() == ["a.py", "b"]
    assert zip_comment(tmp_path / "out.zip") == "kind"


def test_the_formats_of_phones_are_found_and_open(shared_data):
    images = find_images(shared_data / "ordinary_files" / "phone-formats" / "images")
    assert [name for name, path in images.items() if open_image(path).convert("RGB")] == list("abcef")


def test_a_true_heic_file_opens(tmp_path):
    pillow_heif.from_bytes("RGB", (64, 32), bytes(64 * 32 * 3)).save(tmp_path / "a.HeIc")
    image = open_image(find_images(tmp_path)["a"])
    assert (image.format, image.convert("RGB").size) == ("HEIF", (64, 32))


def test_files_that_are_passed_over_are_named(tmp_path, caplog):
    for name in ("a.JPG", "b.cr2", ".c.jpg", "Thumbs.db"):
        (tmp_path / name).touch()
    assert list(find_images(tmp_path)) == ["a"]
    assert ": .c.jpg, b.cr2." in caplog.text
