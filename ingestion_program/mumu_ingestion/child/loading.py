"""Finding a package's predictor class and constructing it."""

from __future__ import annotations

import gc
import importlib
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".safetensors")
_USUAL_NAME = "UnifiedPredictor"


def load_predictor(package: Path, class_name: str | None) -> Any:
    os.chdir(package)
    sys.path.insert(0, str(package))
    sys.argv = [str(package / "inference.py")]
    predictor_class = _find_class(importlib.import_module("inference"), class_name, package)
    folder = package / "model"
    try:
        return _construct(predictor_class, folder, folder / "config.yaml")
    except Exception as error:
        files = [path for path in folder.rglob("*") if _is_weights_file(path)]
        if len(files) != 1 or isinstance(error, ImportError):
            raise
        with_folder = f"{type(error).__name__}: {error}"
    gc.collect()  # The half-built model must not count towards memory or parameters.
    try:
        return _construct(predictor_class, files[0], folder / "config.yaml")
    except Exception as error:
        with_file = f"{type(error).__name__}: {error}"
        if with_file == with_folder:
            raise
        message = f"given model/: {with_folder[:800]}; given {files[0].name}: {with_file[:800]}"
        raise RuntimeError(message).with_traceback(error.__traceback__) from None


def _is_weights_file(path: Path) -> bool:
    return path.suffix.lower() in WEIGHT_SUFFIXES and not path.name.startswith(".") and path.is_file()


def _construct(predictor_class: type, weights: Path, config: Path) -> Any:
    signature = inspect.signature(predictor_class)
    if config.is_file() and "config_path" in signature.parameters:
        return predictor_class(str(weights), config_path=str(config))
    try:
        signature.bind(str(weights))
    except TypeError:
        return predictor_class(str(weights), str(config))
    return predictor_class(str(weights))


def _find_class(module: ModuleType, name: str | None, package: Path) -> type:
    if hasattr(module, name or _USUAL_NAME):
        return getattr(module, name or _USUAL_NAME)
    candidates = {
        value
        for value in vars(module).values()
        if inspect.isclass(value) and callable(getattr(value, "predict", None)) and _is_own(value, package)
    }
    # A base class is no rival of the class that extends it.
    leaves = [one for one in candidates if not any(one in other.__mro__[1:] for other in candidates)]
    if name is None and len(leaves) == 1:
        return leaves[0]
    names = ", ".join(sorted(one.__name__ for one in leaves))
    advice = (
        f"Choose one of {names} with --predictor." if leaves else "No class there has a predict() method."
    )
    raise LookupError(f"inference.py defines no {name or _USUAL_NAME}. {advice}")


def _is_own(candidate: type, package: Path) -> bool:
    source = getattr(sys.modules.get(candidate.__module__), "__file__", None)
    return source is not None and package.resolve() in Path(source).resolve().parents
