"""The ingestion program ships alone, so its journal is tested against the shared one."""

from mumu_ingestion.journal import ANSWERS_FILE, Journal
from mumu_scoring.common.journal import append_to_journal, read_journal


def test_both_journals_keep_the_same_rows_after_a_kill_in_any_line(tmp_path):
    def open_journal():
        return Journal(tmp_path / "rerun", {}, None, 0)

    def ids(path):
        return [row["image_id"] for row in read_journal(path, dict)]

    journal, ours, shared = open_journal(), tmp_path / "rerun" / ANSWERS_FILE, tmp_path / "shared.jsonl"
    for name in "abc":
        journal.add(name, {"answer": "é"})
    whole = ours.read_bytes()
    # A row that lacks only its line end may be kept or done again.
    for cut in (cut for cut in range(len(whole) + 1) if whole[cut : cut + 1] != b"\n"):
        for path in (ours, shared):
            path.write_bytes(whole[:cut])
        open_journal().add("z", {"answer": ""})
        with append_to_journal(shared) as append:
            append({"image_id": "z"})
        assert ids(ours) == ids(shared) == [*"abc"[: whole[:cut].count(b"\n")], "z"]
