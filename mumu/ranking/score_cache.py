"""Scores that are kept between runs of `mumu rank`, since an upload can take minutes."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from mumu_scoring import ModelInfo, Reference, score_submission
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.reference.stored import file_digest, value_digest
from mumu_scoring.version import __version__


class Scored(msgspec.Struct, frozen=True):
    scores: dict[str, float]
    signature: dict[str, str]
    declared: ModelInfo
    evidence_digest: str


@dataclass(frozen=True)
class ScoreCache:
    folder: Path
    reference: Reference

    def score(self, path: Path, digest: str) -> Scored:
        """Raises SubmissionError for a rejected upload. A damaged entry is computed again."""
        summary, evidence = self._files(digest)
        try:
            scored = msgspec.json.decode(summary.read_bytes(), type=Scored)
            if file_digest(evidence) == scored.evidence_digest:
                return scored
        except (OSError, msgspec.DecodeError):
            pass
        result = score_submission(path, self.reference)
        assert result.model_info is not None
        # The evidence tells a hidden reference's labels.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_file(evidence) as scratch:
            result.evidence.save(scratch)
        scored = Scored(result.scores, result.signature, result.model_info, file_digest(evidence))
        with atomic_file(summary) as scratch:
            scratch.write_bytes(msgspec.json.encode(scored))
        return scored

    def evidence(self, digest: str) -> PerImageStats:
        return PerImageStats.load(self._files(digest)[1])

    def _files(self, digest: str) -> tuple[Path, Path]:
        key = value_digest([__version__, self.reference.digest, digest])
        return self.folder / f"{key}.json", self.folder / f"{key}.npz"
