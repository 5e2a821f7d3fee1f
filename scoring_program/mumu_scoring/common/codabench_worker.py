"""Where Codabench's worker puts an upload, and which names its storage can keep."""

from pathlib import Path

_BUCKET_NAME = "private"


def storage_name(name: str) -> str:
    """A split's or a file's name as it may reach Codabench: private_test becomes final_test."""
    return name.replace(_BUCKET_NAME, "final")


def storage_name_problem(name: str) -> str | None:
    if _BUCKET_NAME not in name:
        return None
    return (
        f'Codabench cuts a file\'s name at "{_BUCKET_NAME}", so {name} would be lost or overwritten there. '
        f"Call it {storage_name(name)}."
    )


def upload_folder(input_folder: Path) -> Path:
    """The reworked worker mounts the upload beside the input folder. The earlier one copies it to `res`."""
    mounted = input_folder.absolute().parent / "ingested_program"
    return mounted if mounted.is_dir() and any(mounted.iterdir()) else input_folder / "res"
