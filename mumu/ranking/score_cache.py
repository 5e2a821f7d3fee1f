"""What is kept between rankings, so that a decision or one more upload costs only what is new."""

import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path

import msgspec
import numpy as np

import mumu_scoring
from mumu.ranking.answer_sketch import AnswerSketch, sketch_answers
from mumu.ranking.weight_sketch import WeightSketch, sketch_weights
from mumu_ingestion.weight_headers import STORED_SUFFIXES
from mumu_scoring import ModelInfo, Reference, read_submission
from mumu_scoring.common.atomic import atomic_file, remove, scratch_folder
from mumu_scoring.common.files import file_digest, value_digest
from mumu_scoring.common.fingerprints import combine, fingerprint
from mumu_scoring.common.outputs import ignore_in_git
from mumu_scoring.metrics.bootstrap import THREADS, draw_images, scores_on_draws
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.scoring import score_validated
from mumu_scoring.submission.package import submission_digest, unpack

Arrays = dict[str, np.ndarray]

_LIBRARIES = ("numpy", "hotcoco", "pycocoevalcap", "torch", "open-clip-torch", "transformers")
_STATS, _ANSWERS, _WEIGHTS = "stats.npz", "answers.npz", "weights.npz"


class Scored(msgspec.Struct, frozen=True):
    scores: dict[str, float]
    signature: dict[str, str]
    declared: ModelInfo
    files: dict[str, str]
    """The hashes of the arrays that belong to it, by suffix."""


def upload_digest(path: Path) -> str:
    """The SHA-256 by which verdicts and decisions name an upload."""
    return fingerprint(path) if path.is_file() else submission_digest(path)


@cache
def _code_fingerprint() -> str:
    """Of all the code that makes an entry."""
    parts = [fingerprint(Path(mumu_scoring.__file__).parent), fingerprint(Path(__file__).parent)]
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            parts.append(metadata.version(library))
    return combine(parts)


@dataclass(frozen=True)
class ScoreCache:
    """A damaged file is computed again."""

    folder: Path
    reference: Reference

    def score(self, path: Path, digest: str) -> Scored:
        """Raises SubmissionError for a rejected upload."""
        with suppress(OSError, msgspec.DecodeError):
            scored = msgspec.json.decode(self._file(digest, "json").read_bytes(), type=Scored)
            if all(file_digest(self._file(digest, suffix)) == kept for suffix, kept in scored.files.items()):
                return scored
        reference = self.reference
        submission = read_submission(path, image_ids=reference.image_ids, rules=reference.rules)
        result = score_validated(submission, reference)
        assert result.model_info is not None
        _save(self._file(digest, _ANSWERS), sketch_answers(submission, result.evidence, reference)._asdict())
        with atomic_file(self._file(digest, _STATS)) as scratch:
            result.evidence.save(scratch)
        files = {suffix: file_digest(self._file(digest, suffix)) for suffix in (_STATS, _ANSWERS)}
        scored = Scored(result.scores, result.signature, result.model_info, files)
        with atomic_file(self._file(digest, "json")) as scratch:
            scratch.write_bytes(msgspec.json.encode(scored))
        return scored

    def answers(self, digest: str) -> AnswerSketch:
        """Of an upload that was scored."""
        return AnswerSketch(**_load(self._file(digest, _ANSWERS)))

    def weights(self, path: Path, digest: str) -> WeightSketch:
        file = self._file(digest, _WEIGHTS)
        if stored := _load(file):
            return WeightSketch(**stored)
        if path.suffix.lower() not in STORED_SUFFIXES and zipfile.is_zipfile(path):
            with scratch_folder(file) as unpacked:
                unpack(path, unpacked, self.reference.rules)
                sketch = sketch_weights(unpacked)
        else:
            sketch = sketch_weights(path)
        _save(file, sketch._asdict())
        return sketch

    def samples(self, digests: Sequence[str], resamples: int, seed: int) -> list[Arrays]:
        """Each upload's scores before E, on the same draws of images."""
        files = {digest: self._file(digest, f"{resamples}-{seed}.npz") for digest in digests}
        samples = {digest: _load(file) for digest, file in files.items()}
        if missing := [digest for digest in files if not samples[digest]]:
            every_image = np.ones(len(self.reference.image_ids), bool)
            weights = draw_images(self.reference, every_image, resamples=resamples, seed=seed)

            def resample(digest: str) -> None:
                stats = PerImageStats.load(self._file(digest, _STATS))
                samples[digest] = scores_on_draws(stats, self.reference, None, weights)
                _save(files[digest], samples[digest])

            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(resample, missing))
        return [samples[digest] for digest in digests]

    @cached_property
    def _entries(self) -> Path:
        """The folder for this reference. It replaces that of earlier labels, rules or code."""
        place = value_digest(str(self.reference.folder.resolve()))[:16]
        entries = self.folder / f"{place}-{combine([self.reference.digest, _code_fingerprint()])[:16]}"
        for stale in set(self.folder.glob(f"{place}-*")) - {entries}:
            remove(stale)
        entries.mkdir(mode=0o700, parents=True, exist_ok=True)  # The arrays tell a hidden reference's labels.
        ignore_in_git(entries)
        return entries

    def _file(self, digest: str, suffix: str) -> Path:
        return self._entries / f"{digest}.{suffix}"


def _save(path: Path, arrays: Arrays) -> None:
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def _load(path: Path) -> Arrays:
    """Nothing, if the file is missing or damaged."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            return dict(stored)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return {}
