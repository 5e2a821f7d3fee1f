"""Keeping a secret out of git, where it cannot hold a .gitignore of its own."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path


def exclude_from_git(secret: Path) -> None:
    """List a path in .git/info/exclude of the repository around it, unless git ignores it already."""
    secret = secret.resolve()

    def git(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", *words], cwd=secret.parent, capture_output=True, text=True)

    with suppress(OSError):  # Without git, nothing can be staged.
        if git("check-ignore", "--quiet", "--no-index", f"./{secret.name}").returncode != 1:
            return
        prefix, listing = git("rev-parse", "--show-prefix", "--git-path", "info/exclude").stdout.splitlines()
        pattern = re.sub(r"[\\*?\[ ]", r"\\\g<0>", f"/{prefix}{secret.name}")
        (secret.parent / listing).parent.mkdir(exist_ok=True)
        with Path(secret.parent, listing).open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write(f"\n# A secret of a MUMU challenge.\n{pattern}\n")
