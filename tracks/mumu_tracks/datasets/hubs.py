"""Fetching a data set by name. Each hub's own client keeps the cache and reads its own settings."""

from pathlib import Path

from mumu_scoring.common.errors import MumuError, require

HUBS = {"hf": "Hugging Face", "modelscope": "ModelScope"}


def download(hub: str, name: str, revision: str | None, folder: str | None) -> tuple[Path, str]:
    """Return the local copy and its revision. With `folder`, only that part of the data set is fetched."""
    client = require("huggingface_hub" if hub == "hf" else "modelscope_hub", "qa")
    patterns = [f"{folder}/*"] if folder else None
    try:
        if hub == "hf":
            path = client.snapshot_download(
                name, repo_type="dataset", revision=revision, allow_patterns=patterns
            )
            return Path(path), Path(path).name
        # ModelScope names branches and tags only. The checksum in the run's context pins the content.
        revision = revision or "master"
        path = client.HubApi().download_repo(name, "dataset", revision=revision, allow_patterns=patterns)
        return Path(path), revision
    except Exception as error:  # The clients let the errors of their HTTP libraries through.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise MumuError(
            f"Cannot fetch {name} from {HUBS[hub]}: {reason}.\n"
            "  Pass a local Parquet or JSON Lines copy with --data, or try the track offline with --samples."
        ) from error
