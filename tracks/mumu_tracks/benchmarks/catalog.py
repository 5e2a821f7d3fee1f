"""The three tracks, by name and by the look of their records."""

import re

from mumu_scoring.common.errors import MumuError
from mumu_tracks.benchmarks.cmmu import SUBJECTS, TYPES, Cmmu
from mumu_tracks.benchmarks.mmlu_pro import MmluPro
from mumu_tracks.benchmarks.mmmu_pro import MmmuPro
from mumu_tracks.benchmarks.track import Track
from mumu_tracks.files.records import QaRecord

TRACKS: dict[str, Track] = {track.name: track for track in (MmmuPro(), Cmmu(), MmluPro())}


def track_named(name: str) -> Track:
    """The track of that name, also in evalscope's spelling, such as `mmlu_pro`."""
    if (track := TRACKS.get(name.lower().replace("_", "-"))) is None:
        raise MumuError(f'There is no track "{name}". Choose from: {", ".join(TRACKS)}.')
    return track


def track_of(record: QaRecord, file_name: str = "") -> Track | None:
    """The track that a record's columns or its id point to, or else the name of its file."""
    values = record.values
    record_id = str(values.get("id", values.get("question_id")))
    if "question_info" in values or values.get("type") in TYPES or record_id.partition("_")[0] in SUBJECTS:
        return TRACKS[Cmmu.name]
    if "question_id" in values and ("category" in values or record_id.isdigit()):
        return TRACKS[MmluPro.name]
    if "id" in values and ("options" in values or re.match("(test|validation)_", record_id)):
        return TRACKS[MmmuPro.name]
    patterns = {
        Cmmu.name: "cmmu",
        MmluPro.name: "mmlu.?pro",
        MmmuPro.name: "_(standard.*|vision)_(cot|direct)",
    }
    return next((TRACKS[name] for name, text in patterns.items() if re.search(text, file_name, re.I)), None)
