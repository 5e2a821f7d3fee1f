"""The programs of a bundle. Codabench zips each alone, so each carries the source that it imports."""

import importlib.util
from pathlib import Path

from mumu.bundle.archive import Files, files_in, under
from mumu_scoring.errors import MumuError
from mumu_scoring.project_files import project_file


def package_files(package: str) -> Files:
    """The source of one of the project's packages, under its own name."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise MumuError(f"The package {package} is missing, so this copy of MUMU is incomplete.")
    return under(package, files_in(Path(spec.origin).parent))


def _program(folder: str, script: str, package: str) -> Files:
    entry: Files = {name: project_file(f"{folder}/{name}") for name in (script, "metadata.yaml")}
    return entry | package_files(package)


def scoring_program() -> Files:
    return _program("scoring_program", "score.py", "mumu_scoring")


def ingestion_program() -> Files:
    return _program("ingestion_program", "ingest.py", "mumu_ingestion")
