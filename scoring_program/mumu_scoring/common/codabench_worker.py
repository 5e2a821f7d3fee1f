"""What the bundle, its scoring program and the kit agree on about Codabench."""

from pathlib import Path

REPRODUCTION_MARKER = "reproduction.json"
SEALED_IDS, SEALED_RULES = "image_ids.txt", "rules.yaml"
"""All that the reference data of a sealed phase holds."""

LEADERBOARD_COLUMNS = (
    "final",
    "peak_memory_gb",
    "parameters_m",
    "detection",
    "tagging",
    "captioning",
    "efficiency",
    "gflops_224",
)
WAITING, OUTSIDE_DATES, OVER_CAP, UNUSABLE = -1.0, -2.0, -3.0, -4.0
"""Codabench stores only numbers. No score is negative, so these stand in every column of an unscored row."""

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
