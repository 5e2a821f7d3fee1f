"""What the fuzzers share. They are no part of the test suite, and need the extra `fuzz`.

python -m tests.fuzz.NAME -max_total_time=600
"""

import sys
import tempfile
from pathlib import Path

import atheris


def fuzz(check, seeds, words=()):
    """Call check(folder, content) on mutations of the seeds, into which libFuzzer also splices the words."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "corpus").mkdir()
        for number, seed in enumerate(seeds):
            (folder / "corpus" / str(number)).write_bytes(seed if isinstance(seed, bytes) else seed.encode())
        escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in (",", *words))
        (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
        options = [f"-dict={folder / 'words'}", "-timeout=20", "-print_final_stats=1"]
        atheris.Setup(
            [sys.argv[0], *options, *sys.argv[1:], str(folder / "corpus")],
            lambda content: check(folder, content),
        )
        atheris.Fuzz()
