"""Looking into the Hugging Face cache, without the network."""

from pathlib import Path

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


def has_weights(model: Path | str, config_file: str = "config.json", revision: str | None = None) -> bool:
    """Whether a model's folder, or the cache of its name on the hub, holds its config and a weights file."""
    from huggingface_hub import try_to_load_from_cache

    config = Path(model).expanduser() / config_file
    if not config.is_file():
        cached = try_to_load_from_cache(str(model), config_file, revision=revision)
        if not isinstance(cached, str):
            return False
        config = Path(cached)
    return any(file.suffix in _WEIGHT_SUFFIXES for file in config.parent.iterdir())
