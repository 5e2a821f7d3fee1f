"""A finding is any error but a RunError, or a count of parameters that safetensors itself does not share."""

import io
import math
import zipfile

import atheris
import numpy as np
import safetensors.numpy

from tests.fuzz.harness import fuzz

with atheris.instrument_imports(include=["mumu_ingestion"]):
    from mumu_ingestion import RunError
    from mumu_ingestion.weight_headers import count_stored_parameters


def check(folder, content):
    is_zip = content.startswith(b"PK")
    path = folder / ("upload.zip" if is_zip else "package/model.safetensors")
    path.parent.mkdir(exist_ok=True)
    if content.startswith(b"{"):  # A mutation would hardly ever keep the length of the header right.
        header, _, data = content.partition(b"\n")
        content = len(header).to_bytes(8, "little") + header + data
    path.write_bytes(content)
    try:
        stored = count_stored_parameters(path if is_zip else path.parent)
    except RunError:
        return
    assert 0 <= stored.at_least <= 2 * stored.bytes
    if stored.parameters is not None and not is_zip:
        try:
            tensors = safetensors.deserialize(content)
        except safetensors.SafetensorError:
            return
        assert stored.parameters == sum(math.prod(tensor["shape"]) for _, tensor in tensors)


if __name__ == "__main__":
    weights = safetensors.numpy.save(
        {"a": np.zeros((2, 3), np.float32), "b": np.zeros(4, np.int8)}, {"k": "v"}
    )
    end = 8 + int.from_bytes(weights[:8], "little")
    seeds = [weights, weights[8:end] + b"\n" + weights[end:]]
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
            archive.writestr("model/é.safetensors", weights)
        seeds.append(buffer.getvalue())
    fuzz(check, seeds, ['"shape"', '"F16"', '"F4"', "[]", "{}", "null", "true", "-1", "1e9", "9" * 30])
