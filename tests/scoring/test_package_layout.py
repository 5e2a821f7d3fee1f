import json
import subprocess
import sys
import tarfile
import zipfile

import pytest

from mumu_scoring import MumuError, SubmissionError, load_rules, validate_submission
from mumu_scoring.rules import rules_with
from mumu_scoring.submission.package import unpack
from tests.scoring.samples import package_files, write_folder, write_zip

FILES = package_files()
WEIGHTS = "model/weights.safetensors"
INDEX = "model/model.safetensors.index.json"


def without(name):
    return {key: value for key, value in FILES.items() if key != name}


def shard(number):
    return f"model-0000{number}-of-00002.safetensors"


def sharded(present, listed):
    index = json.dumps({"weight_map": {str(number): shard(number) for number in listed}}).encode()
    return {
        **without(WEIGHTS),
        **{f"model/{shard(n)}": b"w" for n in present},
        **({INDEX: index} if listed else {}),
    }


def kinds(path, **options):
    return [fault.kind for fault in validate_submission(path, **options).faults]


@pytest.mark.parametrize("write", [write_zip, write_folder])
@pytest.mark.parametrize(
    ("files", "kind", "words"),
    [
        ({f"my team/{name}": content for name, content in FILES.items()}, "outer_folder", '"my team/"'),
        ({"submission.zip": b"PK"}, "nested_archive", "submission.zip"),
        ({**without("README.md"), "readme.txt": b""}, "missing_file", 'There is "readme.txt"'),
        (without("predictions.json"), "missing_file", "predictions.json is missing"),
        (without(WEIGHTS), "no_weights", ".safetensors"),
        ({**FILES, WEIGHTS: b""}, "empty_weights", "empty"),
        ({**FILES, WEIGHTS: b"version https://git-lfs.github.com/spec/v1\n"}, "lfs_pointer", "git lfs pull"),
        ({**FILES, "metadata.yaml": b"command: x"}, "platform_metadata", "Codabench would run it"),
        (sharded([1], [1, 2]), "missing_shard", shard(2)),
        (sharded([2], []), "missing_shard", shard(1)),
        (sharded([1, 2], [1]), "bad_index", "not listed"),
        ({**FILES, INDEX: b"[]"}, "bad_index", "weight_map"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layout_faults(tmp_path, write, files, kind, words):
    validation = validate_submission(write(tmp_path / "s.zip", files))
    assert [fault.kind for fault in validation.faults] == [kind]
    assert words in validation.report()


@pytest.mark.parametrize("write", [write_zip, write_folder])
@pytest.mark.parametrize(
    "files",
    [
        sharded([1, 2], [1, 2]),
        {name.replace("/", "\\"): content for name, content in FILES.items()},
        {f"./{name}": content for name, content in FILES.items()},
        {**FILES, "__MACOSX/._predictions.json": b"x", ".DS_Store": b"", "model/._weights.safetensors": b""},
    ],
)
def test_harmless_forms(tmp_path, write, files):
    validation = validate_submission(write(tmp_path / "s.zip", files))
    assert (validation.faults, validation.warnings) == ([], [])


def test_only_the_worker_may_add_metadata(tmp_path):
    files = {**FILES, "metadata": b"exitCode: 0"}
    assert kinds(write_folder(tmp_path / "res", files)) == []
    assert kinds(write_zip(tmp_path / "s.zip", files)) == ["platform_metadata"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("predictions.json", "repeated_entry"),
        ("model\\config.yaml", "repeated_entry"),
        ("README.md/x", "repeated_entry"),
        ("../x", "path_leaves_root"),
        ("model\\..\\..\\x", "path_leaves_root"),
        ("/x", "path_leaves_root"),
        ("C:/x", "path_leaves_root"),
        ("x" * 300, "long_path"),
    ],
)
def test_unsafe_entries_are_neither_accepted_nor_unpacked(tmp_path, name, kind):
    path = write_zip(tmp_path / "s.zip", [*FILES.items(), (name, FILES["predictions.json"])])
    assert kinds(path) == [kind]
    with pytest.raises(SubmissionError):
        unpack(path, tmp_path / "deep" / "out", load_rules())
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_out_of_the_folder_is_not_followed(tmp_path):
    (tmp_path / "secret.json").write_text("{quokka}")
    folder = write_folder(tmp_path / "res", without("predictions.json"))
    (folder / "predictions.json").symlink_to(tmp_path / "secret.json")
    validation = validate_submission(folder)
    assert validation.faults[0].kind == "link"
    assert "quokka" not in validation.report()


def test_other_archives(tmp_path):
    folder = write_folder(tmp_path / "files", FILES)
    for mode, name in (("w", "tar file"), ("w:gz", "tar.gz file")):
        with tarfile.open(tmp_path / "s.zip", mode) as archive:
            archive.add(folder, ".")
        assert name in validate_submission(tmp_path / "s.zip").report()
    (tmp_path / "s.rar").write_bytes(b"Rar!\x1a\x07\x01\x00")
    assert "RAR" in validate_submission(tmp_path / "s.rar").report()
    assert kinds(write_zip(tmp_path / "s.zip", FILES, zipfile.ZIP_BZIP2)) == ["compression"]


def test_damaged_zips(tmp_path):
    path = write_zip(tmp_path / "s.zip", FILES, zipfile.ZIP_STORED)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert kinds(path) == ["damaged_zip"]
    path.write_bytes(whole.replace(b"A dog", b"A cat"))
    assert kinds(path) == ["damaged_file"]
    flags = whole.index(b"PK\x01\x02") + 8
    path.write_bytes(whole[:flags] + b"\x01" + whole[flags + 1 :])
    assert kinds(path) == ["encrypted_zip"]


def test_weights_are_not_read(tmp_path):
    path = write_zip(tmp_path / "s.zip", {**FILES, WEIGHTS: b"weights!" * 1000}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"weights!", b"bad crc!"))
    assert kinds(path) == []


def test_limits(tmp_path):
    assert kinds(write_zip(tmp_path / "s.zip", {**FILES, "predictions.json": b" " * 2**27})) == [
        "expansion_ratio"
    ]
    path = write_zip(tmp_path / "s.zip", FILES)
    assert kinds(path, rules=rules_with({"upload": {"entries": 5}})) == ["too_many_files"]
    assert kinds(path, rules=rules_with({"upload": {"unpacked_gb": 1e-7}})) == ["too_large"]
    path = write_zip(tmp_path / "s.zip", {f"{number:0200}": b"" for number in range(10_000)})
    assert (
        "list of files is too long"
        in validate_submission(path, rules=rules_with({"upload": {"entries": 5}})).report()
    )


def test_a_missing_file_is_a_wrong_call(tmp_path):
    with pytest.raises(MumuError, match="no submission at") as raised:
        validate_submission(tmp_path / "nothing.zip")
    assert raised.value.exit_status == 2


def test_validate_needs_no_torch_and_no_java(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "mumu",
        "validate",
        write_zip(tmp_path / "s.zip", FILES),
    ]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": ""}, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "msgspec" in imported
    assert imported.isdisjoint({"torch", "hotcoco", "PIL", "jinja2"})
