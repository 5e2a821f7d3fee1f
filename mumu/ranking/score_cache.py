"""What is kept between runs of `mumu rank`, so that a decision or one more upload costs only what is new."""

import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from mumu.ranking.copies import Sketch, sketch_predictions, weight_files
from mumu_scoring import ModelInfo, Reference, read_submission
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.files import file_digest, file_stamp, value_digest
from mumu_scoring.common.outputs import ignore_in_git
from mumu_scoring.metrics.bootstrap import THREADS, draw_images, scores_on_draws
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.scoring import score_validated
from mumu_scoring.submission.package import submission_digest
from mumu_scoring.version import __version__

Samples = dict[str, np.ndarray]


class Scored(msgspec.Struct, frozen=True):
    scores: dict[str, float]
    signature: dict[str, str]
    declared: ModelInfo
    weights: dict[str, int]
    files: dict[str, str]
    """The hashes of the arrays that belong to it, by suffix."""


@dataclass(frozen=True)
class ScoreCache:
    """A damaged file is computed again."""

    folder: Path
    reference: Reference

    def digest(self, path: Path) -> str:
        """The upload's SHA-256. A ZIP is read again only if the file system says that it was touched."""
        if not path.is_file():
            return submission_digest(path)
        file = self.folder / f"{value_digest([file_stamp(path), path.stat().st_ctime_ns])}.sha256"
        with suppress(OSError, ValueError):
            if len(digest := file.read_text()) == 64:
                return digest
        digest = submission_digest(path)
        self._store(file, digest.encode())
        return digest

    def score(self, path: Path, digest: str) -> Scored:
        """Raises SubmissionError for a rejected upload."""
        with suppress(OSError, msgspec.DecodeError):
            scored = msgspec.json.decode(self._file(digest, "json").read_bytes(), type=Scored)
            if all(file_digest(self._file(digest, suffix)) == kept for suffix, kept in scored.files.items()):
                return scored
        reference = self.reference
        submission = read_submission(path, image_ids=reference.image_ids, rules=reference.rules)
        weights = weight_files(path, reference.rules)
        result = score_validated(submission, reference)
        assert result.model_info is not None
        self._store(self._file(digest, "sketch.npz"), sketch_predictions(submission, reference)._asdict())
        with atomic_file(self._file(digest, "npz")) as scratch:
            result.evidence.save(scratch)
        files = {suffix: file_digest(self._file(digest, suffix)) for suffix in ("npz", "sketch.npz")}
        scored = Scored(result.scores, result.signature, result.model_info, weights, files)
        self._store(self._file(digest, "json"), msgspec.json.encode(scored))
        return scored

    def stats(self, digest: str) -> PerImageStats:
        return PerImageStats.load(self._file(digest, "npz"))

    def sketch(self, digest: str) -> Sketch:
        return Sketch(**_load(self._file(digest, "sketch.npz")))

    def samples(self, digests: Sequence[str], resamples: int, seed: int) -> list[Samples]:
        """Each upload's scores before E, on the same draws of images."""
        # NumPy does not promise the same draws from one version to the next.
        suffix = f"{resamples}-{seed}-{np.__version__}.npz"
        samples = {}
        for digest in digests:
            with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
                samples[digest] = _load(self._file(digest, suffix))
        if missing := set(digests) - samples.keys():
            every_image = np.ones(len(self.reference.image_ids), bool)
            weights = draw_images(self.reference, every_image, resamples=resamples, seed=seed)

            def resample(digest: str) -> None:
                samples[digest] = scores_on_draws(self.stats(digest), self.reference, None, weights)
                self._store(self._file(digest, suffix), samples[digest])

            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(resample, missing))
        return [samples[digest] for digest in digests]

    def _file(self, digest: str, suffix: str) -> Path:
        return self.folder / f"{value_digest([__version__, self.reference.digest, digest])}.{suffix}"

    def _store(self, path: Path, content: bytes | Samples) -> None:
        # The arrays tell a hidden reference's labels. A folder with the user's own files must stay in git.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.with_name(".gitignore").exists() and all(
            len(file.name.partition(".")[0]) == 64 for file in self.folder.iterdir()
        ):
            ignore_in_git(self.folder)
        with atomic_file(path) as scratch, scratch.open("wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                np.savez(file, allow_pickle=False, **content)


def _load(path: Path) -> Samples:
    with np.load(path, allow_pickle=False) as stored:
        return dict(stored)
