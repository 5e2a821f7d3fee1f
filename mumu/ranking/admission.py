"""From uploads to entries: whose each one is, its scores, and all that can be found without an order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from mumu.bundle.settings import PhaseSettings
from mumu.codabench.records import FINISHED, read_pull_time
from mumu.ranking.entries import CONTRADICTED, DAMAGED_RECORD, NOT_SCORED, OUTDATED, PROCEDURAL, Entry
from mumu.ranking.jury import TIME_UNKNOWN, Decision, code_of
from mumu.ranking.phase_limits import PhaseLimits
from mumu.ranking.registration import Registration, comparable, fact_sheet_problems
from mumu.ranking.score_cache import ScoreCache, upload_digest
from mumu.ranking.uploads import Upload
from mumu_ingestion import RunError
from mumu_ingestion.weight_headers import count_stored_parameters
from mumu_scoring import ModelInfo, Rules, SubmissionError
from mumu_scoring.common.files import value_digest
from mumu_scoring.common.progress import Progress
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.submission.findings import Rejected
from mumu_scoring.submission.package import GB

_ENDED = (FINISHED, "Failed", "Cancelled")
# Files also hold buffers, and sometimes a tied matrix twice.
_STORED_EXCESS = 1.1
_MIN_BYTES_PER_PARAMETER = 0.25


def make_entries(
    uploads: Sequence[Upload], registration: Registration | None, phase: PhaseSettings | None
) -> list[Entry]:
    entries, spellings = [], dict[str, str]()
    originals: dict[tuple[str, str, bool], Entry] = {}
    for upload in uploads:
        member = registration.member_of(upload) if registration else None
        # As on the platform, an account is a team unless the registration list joins several.
        name = upload.record.owner or upload.name
        team = member.team if member else spellings.setdefault(comparable(name), name)
        digest = upload_digest(upload.path) if upload.path.exists() else value_digest(upload.name)
        entries.append(entry := Entry(team, upload, digest, is_registered=member is not None))
        is_early = bool(phase and upload.uploaded and upload.uploaded < phase.start)
        # As on the leaderboard, a file that did not finish counts from when it comes again.
        used_no_cap = is_early or bool(upload.record.seen_when and upload.record.status != FINISHED)
        if registration and not member and upload.record.owner:
            hint = did_you_mean(name, registration.members)
            entry.unscored_because = f'The account "{name}" is not registered.{hint}'
        elif (original := originals.setdefault((team, digest, used_no_cap), entry)) is not entry:
            # Version 1 records a rerun as an upload. The first keeps its time, and has finished if any has.
            entry.repeats = original
            if upload.record.status == FINISHED:
                record = msgspec.structs.replace(original.upload.record, status=FINISHED)
                original.upload = replace(original.upload, record=record)
    return entries


def check_limits(entries: Sequence[Entry], phase: PhaseSettings) -> None:
    """The dates and the caps. As on the leaderboard, a file that was refused counts if it comes again."""
    limits, refused = PhaseLimits(phase), set[Entry]()
    for entry in entries:
        record, original = entry.upload.record, entry.repeats
        uses_cap = record.status == FINISHED and not record.storage_fault
        if not record.uploaded or (original and not (original in refused and uses_cap)):
            continue
        violation = limits.admit(entry.team, record.uploaded, finished=uses_cap)
        if violation and not original:
            entry.find(*violation, excludes=True)
            refused.add(entry)
        elif original and not violation:
            entry.repeats = None
            refused.remove(original)


def score_entries(
    entries: Sequence[Entry], cache: ScoreCache, include_unfinished: bool, progress: Progress
) -> None:
    for done, entry in enumerate(entries, start=1):
        record = entry.upload.record
        if not entry.upload.path.exists():
            entry.unscored_because = record.storage_fault or "Its ZIP is missing. Pull the phase again."
            entry.find(NOT_SCORED, entry.unscored_because)
        # An unfinished upload does not count against a phase's cap, so it would be a free try.
        elif record.status != FINISHED and not include_unfinished:
            entry.unscored_because = f"Its status on the platform is {record.status}."
            if record.status not in _ENDED:
                entry.find(NOT_SCORED, "Codabench had not finished with it. Pull the phase again.")
        else:
            try:
                entry.scored = cache.score(entry.upload.path, entry.digest)
            except SubmissionError as error:
                fault = error.faults[0].examples[0] if isinstance(error, Rejected) else error
                entry.unscored_because = f"Rejected: {fault}"
        progress("Scoring submissions", done, len(entries))


def check_conduct(
    entries: Sequence[Entry], registration: Registration | None, phase: PhaseSettings | None
) -> None:
    """The rules of the competition's pages: one account a team, fact sheets, and a time that is known."""
    accounts = defaultdict[object, set[str]](set)
    for entry in entries:
        accounts[entry.team] |= {comparable(entry.upload.record.owner)} - {""}
    for entry in (entry for entry in entries if not entry.repeats):
        upload = entry.upload
        if upload.damage:
            text = f"{upload.damage} So its account is unknown. Remove that file, and pull the phase again."
            entry.find(DAMAGED_RECORD, text, key="", excludes=True)
        elif registration:
            for problem in fact_sheet_problems(upload, registration.member_of(upload)):
                entry.find("fact_sheet", problem)
        if (count := len(accounts[entry.team])) > 1:
            entry.find("several_accounts", f"The team uploaded from {count} accounts. The rules allow one.")
        if not phase:
            entry.find(TIME_UNKNOWN, "The phase's dates are not known, so it may be late or over a cap.")
        elif not upload.uploaded:
            entry.find(TIME_UNKNOWN, "It has no record from `mumu codabench pull`, so it may be late.")
        if phase and (doubt := upload.record.time_doubt):
            entry.find(TIME_UNKNOWN, doubt)
        if phase and (pulled := read_pull_time(upload.path.parent)) and pulled < phase.end:
            text = "The phase was pulled before it closed, so uploads may be missing. Pull it again."
            entry.find(TIME_UNKNOWN, text)


def check_sizes(entry: Entry, rules: Rules) -> None:
    if "parameters_m" not in entry.measured:
        for doubt in _size_doubts(entry.upload.path, entry.declared):
            entry.find("size_doubt", doubt)
    for name, value in entry.corrected.items():
        if value > (limit := getattr(rules.limits, name, value)):
            entry.find(
                "over_limit", f"The jury set {name} to {value:g}; the limit is {limit:g}.", excludes=True
            )


def _size_doubts(path: Path, declared: ModelInfo) -> list[str]:
    """Ways in which the weight files contradict the declared size."""
    if path.is_file() and path.suffix.lower() == ".json":
        return ["It is a bare predictions.json, with no weights to compare."]
    try:
        stored = count_stored_parameters(path)
    except RunError as error:
        return [str(error)]
    parameters, doubts = declared.parameters_m * 1e6, []
    claim = f"It declares {declared.parameters_m:g} M parameters, but its weight files"
    if stored.at_least > parameters * _STORED_EXCESS:
        how_many = "" if stored.parameters else "at least "
        doubts.append(f"{claim} hold {how_many}{stored.at_least / 1e6:.4g} M values.")
    if stored.bytes < parameters * _MIN_BYTES_PER_PARAMETER:
        doubts.append(f"{claim} have only {stored.bytes:,} bytes.")
    if declared.peak_memory_gb * GB < max(stored.at_least, parameters) * _MIN_BYTES_PER_PARAMETER:
        doubts.append(f"It declares {declared.peak_memory_gb:g} GB of memory, too little for its weights.")
    return doubts


def check_teams(entries: Sequence[Entry]) -> None:
    """The challenge disqualifies teams, so one failed rerun is a question about the team's other uploads."""
    for failed in entries:
        if (
            any(finding.from_rerun and finding.excludes for finding in failed.findings)
            and not failed.is_ranked
        ):
            for entry in entries:
                if entry.team == failed.team and entry is not failed:
                    entry.find(
                        "team_failed", "Another upload of this team failed its rerun.", key=failed.digest
                    )


def check_decisions(entries: Sequence[Entry]) -> None:
    """A disqualification or a correction is a question again once a finding that it answered is gone."""
    standing = {finding.id for entry in entries for finding in entry.findings}

    def lost(decision: Decision) -> list[str]:
        return [
            asked
            for asked in decision.questions
            if asked not in standing and code_of(asked) not in PROCEDURAL
        ]

    for entry in entries:
        # Accepting one finding must not undo, by the file's order alone, a disqualification for another.
        dates = {decision.date for decision in entry.decisions if decision.decision == "disqualify"}
        if (
            (last := entry.latest("accept", "disqualify"))
            and last.decision == "accept"
            and last.date in dates
        ):
            entry.find(CONTRADICTED, f"The jury both disqualified and accepted it on {last.date}.")
        for decision in filter(None, [entry.disqualification or entry.latest("correct")]):
            if gone := lost(decision):
                text = f"The decision of {decision.date} to {decision.decision} answered {', '.join(gone)}"
                entry.find(OUTDATED, f"{text}, which is no longer found.")
