"""Where Codabench's worker puts an upload for the scoring job."""

from pathlib import Path


def upload_folder(input_folder: Path) -> Path:
    """The reworked worker mounts the upload beside the input folder. The earlier one copies it to `res`."""
    mounted = input_folder.absolute().parent / "ingested_program"
    return mounted if mounted.is_dir() and any(mounted.iterdir()) else input_folder / "res"
