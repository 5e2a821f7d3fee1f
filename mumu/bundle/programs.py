"""The programs of a bundle. Codabench zips each alone, so each carries the source that it imports."""

import importlib.util
from pathlib import Path

import yaml

from mumu.bundle.archive import under
from mumu_ingestion.defaults import CAP_OVER_LIMIT
from mumu_scoring.common.archives import Files, files_in
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.common.textfiles import read_yaml


def package_files(package: str) -> Files:
    """The source of one of the project's packages, under its own name."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise MumuError(f"The package {package} is missing, so this copy of MUMU is incomplete.")
    return under(package, files_in(Path(spec.origin).parent))


def _program(folder: str, script: str, package: str, options: str) -> Files:
    metadata = read_yaml(project_file(f"{folder}/metadata.yaml"))
    metadata["command"] += f" {options}"
    entry: Files = {
        script: project_file(f"{folder}/{script}"),
        "metadata.yaml": yaml.safe_dump(metadata, width=1000).encode(),
    }
    return entry | package_files(package)


def scoring_program(deadline_s: int) -> Files:
    return _program("scoring_program", "score.py", "mumu_scoring", f"--time-limit {deadline_s}")


def ingestion_program(deadline_s: int, memory_limit_gb: float) -> Files:
    options = f"--deadline {deadline_s} --memory-cap-gb {CAP_OVER_LIMIT * memory_limit_gb:g}"
    return _program("ingestion_program", "ingest.py", "mumu_ingestion", options)
