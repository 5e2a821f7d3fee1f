"""The reruns and audits that a ranking waits for. Each has a folder, from which it resumes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mumu.ranking.entries import STALE_VERDICT, Rerun
from mumu.ranking.jury import HASH_LENGTH, NOT_AUDITED, NOT_RERUN, SMALL_SAMPLE, code_of
from mumu.ranking.reruns import read_reruns
from mumu.ranking.results import Ranking, UploadRow
from mumu.ranking.score_cache import upload_digest
from mumu.ranking.uploads import Upload
from mumu.reproduce import Options, reproduce_submission
from mumu_data.challenge import AUDIT, PRIVATE_TEST
from mumu_scoring import MumuError, Reference
from mumu_scoring.common.errors import listed
from mumu_scoring.common.progress import Progress
from mumu_scoring.reproduction.verdict import VERDICT_FILE, Verdict, read_verdict

logger = logging.getLogger(__name__)


@dataclass
class Checks:
    uploads: Sequence[Upload]
    challenge: Path
    references: Mapping[str, Reference]
    """By split."""
    folder: Path
    options: Options
    progress: Progress
    _tried: set[Path] = field(default_factory=set)

    def verdicts(self) -> dict[str, list[Rerun]]:
        """By their upload's digest. Those that `mumu reproduce` wrote into the folder count too."""
        return read_reruns(self.folder) if any(self.folder.glob(f"[!.]*/{VERDICT_FILE}")) else {}

    def judge_stale_verdicts(self) -> None:
        """After a label or a rule has changed, judge the stored answers again. No model runs."""
        verdicts = self.verdicts()
        for upload in self.uploads:
            for rerun in verdicts.pop(upload_digest(upload.path), ()):
                split = AUDIT if rerun.verdict.audit else PRIVATE_TEST
                if rerun.verdict.run and split in self.references and self._is_stale(rerun.verdict):
                    logger.info("Judging %s again.", rerun.name)
                    try:
                        self._reproduce(upload, split, self.folder / rerun.name, rejudge=True)
                    except MumuError as error:
                        logger.warning("%s cannot be judged again. %s", rerun.name, error)

    def hear_appeal(self, name: str) -> None:
        """Rerun an upload a second time, and repeat an audit that it did not pass."""
        upload = self._upload(name)
        self._run(upload, PRIVATE_TEST, "-appeal")
        audit = self._folder_of(upload, AUDIT)
        if (audit / VERDICT_FILE).is_file() and read_verdict(audit).verdict != "pass":
            self._run(upload, AUDIT, "-appeal")

    def run_missing(self, ranking: Ranking) -> bool:
        """Run what the contenders lack, and tell whether that was anything. Audits wait for all reruns."""
        contenders = sorted(
            (row for row in ranking.uploads if row.holds_up), key=lambda row: -(row.final or 0)
        )
        for split in self.references:
            waiting = [self._upload(row.submission) for row in contenders if _lacks(row, split)]
            if sum(self._run(upload, split) for upload in waiting if not self._has_ended(upload, split)):
                return True
        return False

    def _upload(self, name: str) -> Upload:
        for upload in self.uploads:
            if name in (upload.name, upload.path.name):
                return upload
        raise MumuError(f'There is no upload "{name}". There are {listed(u.name for u in self.uploads)}.')

    def _folder_of(self, upload: Upload, split: str, suffix: str = "") -> Path:
        digest = upload_digest(upload.path)[:HASH_LENGTH]
        return self.folder / f"{upload.path.stem}-{digest}{'-audit' * (split == AUDIT)}{suffix}"

    def _is_stale(self, verdict: Verdict) -> bool:
        has_other_labels = verdict.audit and verdict.audit.reference_sha256 != self.references[AUDIT].digest
        return bool(has_other_labels or verdict.mismatch(self.references[PRIVATE_TEST]))

    def _has_ended(self, upload: Upload, split: str) -> bool:
        """A run that never started is tried again, since the package index may have been out of reach."""
        folder = self._folder_of(upload, split)
        run = read_verdict(folder).run if (folder / VERDICT_FILE).is_file() else None
        images = len(self.references[split].image_ids)
        return run is not None and run.planned_images >= min(self.options.sample or images, images)

    def _run(self, upload: Upload, split: str, suffix: str = "") -> bool:
        if (folder := self._folder_of(upload, split, suffix)) in self._tried:
            return False
        self._tried.add(folder)
        logger.info("%s upload %s.", "Auditing" if split == AUDIT else "Rerunning", upload.name)
        verdict = self._reproduce(upload, split, folder)
        codes = listed(reason.code for reason in verdict.reasons)
        logger.info(
            "Upload %s: %s.", upload.name, f"{verdict.verdict} ({codes})" if codes else verdict.verdict
        )
        return True

    def _reproduce(self, upload: Upload, split: str, folder: Path, *, rejudge: bool = False) -> Verdict:
        def progress(stage: str, done: int, total: int) -> None:
            self.progress(f"{folder.name}: {stage}", done, total)

        options = replace(
            self.options,
            reference=self.references[split],
            test_reference=self.references[PRIVATE_TEST] if split == AUDIT else None,
            rejudge=rejudge,
        )
        return reproduce_submission(upload.path, self.challenge / split, folder, options, progress)


def _lacks(row: UploadRow, split: str) -> bool:
    codes = {code_of(question.id) for question in row.questions if question.is_open}
    runs = [run for run in row.reruns if run.is_audit == (split == AUDIT)]
    if any(run.coverage and run.coverage[0] == run.coverage[1] for run in runs):
        return False
    if runs and codes & {SMALL_SAMPLE, STALE_VERDICT}:
        return True
    # A package that cannot be rerun cannot be audited either.
    return NOT_AUDITED in codes and NOT_RERUN not in codes if split == AUDIT else NOT_RERUN in codes
