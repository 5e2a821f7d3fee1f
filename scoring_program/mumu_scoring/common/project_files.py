"""Where the project's files are: those that the bundle and the packer copy, and the download cache."""

import os
from pathlib import Path

from mumu_scoring.common.errors import MumuError


def project_file(relative: str) -> Path:
    """Find a file or folder, such as `baseline/configs`, in a checkout or in an installed wheel."""
    package = Path(__file__).resolve().parents[1]
    in_checkout = (
        package.parent.name == "scoring_program" and (package.parents[1] / "pyproject.toml").is_file()
    )
    path = (package.parents[1] if in_checkout else package.parent / "mumu" / "files") / relative
    if not path.exists():
        raise MumuError(f"{path} is missing, so this copy of MUMU is incomplete. Install it again.")
    return path


def cache_folder() -> Path:
    """`MUMU_CACHE`, or the user's cache folder. It may not exist yet, and may be read-only."""
    if chosen := os.environ.get("MUMU_CACHE"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("mumu")
