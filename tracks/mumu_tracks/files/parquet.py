"""Rows of a Parquet file. The images stay on disk until a question needs them."""

import functools
import threading
from pathlib import Path
from typing import Any

from mumu_scoring.common.errors import MumuError, require
from mumu_tracks.files.pictures import is_image_column
from mumu_tracks.files.records import QaRecord

_one_reader = threading.Lock()


def read_parquet(path: Path) -> list[QaRecord]:
    arrow, parquet = require("pyarrow", "qa"), require("pyarrow.parquet", "qa")
    path, records = path.absolute(), list[QaRecord]()
    try:
        with parquet.ParquetFile(path) as file:
            image_columns = [name for name in file.schema_arrow.names if is_image_column(name)]
            text_columns = [name for name in file.schema_arrow.names if name not in image_columns]
            for group in range(file.num_row_groups):
                for row, values in enumerate(file.read_row_group(group, text_columns).to_pylist()):
                    for column in image_columns:
                        values[column] = functools.partial(_cell, path, group, column, row)
                    records.append(QaRecord(values, f"{path}, row {len(records) + 1}", path.parent))
    except (arrow.ArrowException, OSError) as error:
        raise MumuError(
            f"{path} is not a Parquet file that can be read ({error}). "
            "A clone made without Git LFS holds only pointers to the files."
        ) from error
    return records


def _cell(path: Path, group: int, column: str, row: int) -> Any:
    with _one_reader:
        return _column(path, path.stat().st_mtime_ns, group, column)[row].as_py()


# Questions are asked in the order of the file, so the seven image columns of one row group are enough.
@functools.lru_cache(maxsize=8)
def _column(path: Path, modified: int, group: int, column: str) -> Any:
    with require("pyarrow.parquet", "qa").ParquetFile(path) as file:
        return file.read_row_group(group, [column]).column(0)
