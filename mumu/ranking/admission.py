"""From uploads to entries: whose each one is, its scores, and all that can be found without an order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import msgspec

from mumu.bundle.settings import PhaseSettings, platform_date
from mumu.ranking.copies import Sketch, copied_parts, own_weights
from mumu.ranking.entries import DAMAGED_RECORD, OUTDATED, PROCEDURAL, Entry, code_of
from mumu.ranking.jury import Decision
from mumu.ranking.registration import Registration, comparable, fact_sheet_problems
from mumu.ranking.score_cache import ScoreCache
from mumu.ranking.uploads import Upload
from mumu_ingestion import RunError
from mumu_ingestion.weight_headers import count_stored_parameters
from mumu_scoring import ModelInfo, Rules, SubmissionError
from mumu_scoring.common.progress import Progress
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.submission.findings import Rejected
from mumu_scoring.submission.package import GB

_FINISHED = "Finished"
# Files also hold buffers, and sometimes a tied matrix twice.
_STORED_EXCESS = 1.1
_FEWEST_BYTES_PER_PARAMETER = 0.25


def make_entries(
    uploads: Sequence[Upload], registration: Registration | None, cache: ScoreCache
) -> list[Entry]:
    entries, spellings = [], dict[str, str]()
    originals: dict[tuple[str, str], Entry] = {}
    for upload in uploads:
        member = registration.member_of(upload) if registration else None
        # As on the platform, an account is a team unless the registration list joins several.
        name = upload.record.owner or upload.name
        team = member.team if member else spellings.setdefault(comparable(name), name)
        entry = Entry(team, upload, cache.digest(upload.path), is_registered=member is not None)
        entries.append(entry)
        if registration and not member and upload.record.owner:
            hint = did_you_mean(name, registration.members)
            entry.unscored_because = f'The account "{name}" is not registered.{hint}'
        elif (original := originals.setdefault((team, entry.digest), entry)) is not entry:
            # Rerunning an upload on Codabench adds a row. It keeps its time, and has finished if any row has.
            entry.repeats = original
            if upload.record.status == _FINISHED:
                record = msgspec.structs.replace(original.upload.record, status=_FINISHED)
                original.upload = replace(original.upload, record=record)
    return entries


def score_entries(
    entries: Sequence[Entry], cache: ScoreCache, include_unfinished: bool, progress: Progress
) -> None:
    for done, entry in enumerate(entries, start=1):
        # An unfinished upload does not count against a phase's cap, so it would be a free try.
        if (status := entry.upload.record.status) != _FINISHED and not include_unfinished:
            entry.unscored_because = f"Its status on the platform is {status}. --include-unfinished ranks it."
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
    """The rules of the competition's pages: one account a team, fact sheets, the deadline and the caps."""
    accounts = defaultdict[object, set[str]](set)
    for entry in entries:
        accounts[entry.team] |= {comparable(entry.upload.record.owner)} - {""}
    counted = Counter[object]()
    for entry in (entry for entry in entries if not entry.repeats):
        upload, when = entry.upload, entry.upload.uploaded
        if upload.damage:
            text = f"{upload.damage} So its account is unknown. Remove that file, and pull the phase again."
            entry.find(DAMAGED_RECORD, text, key="", excludes=True)
        elif registration:
            for problem in fact_sheet_problems(upload, registration.member_of(upload)):
                entry.find("fact_sheet", problem)
        if (count := len(accounts[entry.team])) > 1:
            entry.find("several_accounts", f"The team uploaded from {count} accounts. The rules allow one.")
        if phase and when and when.replace(microsecond=0) > phase.end:
            text = (
                f"It came at {platform_date(when)} UTC, and the phase closed at {platform_date(phase.end)}."
            )
            entry.find("late", text, excludes=True)
        elif phase and when and upload.record.status == _FINISHED:
            caps = {"in all": phase.max_submissions, f"on {when.date()}": phase.max_submissions_per_day}
            if passed := [span for span, cap in caps.items() if counted[entry.team, span] >= cap]:
                text = f"The team had used up its {caps[passed[0]]} uploads {passed[0]}."
                entry.find("over_cap", text, excludes=True)
            else:
                counted.update((entry.team, span) for span in caps)


def check_sizes(entry: Entry, rules: Rules) -> None:
    assert entry.scored is not None
    if "parameters_m" not in entry.measured:
        for doubt in _size_doubts(entry.upload.path, entry.scored.declared):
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
    if stored.bytes < parameters * _FEWEST_BYTES_PER_PARAMETER:
        doubts.append(f"{claim} have only {stored.bytes:,} bytes.")
    if declared.peak_memory_gb * GB < max(stored.at_least, parameters) * _FEWEST_BYTES_PER_PARAMETER:
        doubts.append(f"It declares {declared.peak_memory_gb:g} GB of memory, too little for its weights.")
    return doubts


def check_copies(
    entries: Sequence[Entry], cache: ScoreCache, public: set[str], baselines: Sequence[Sketch]
) -> None:
    """`entries` are scored, and the earliest comes first."""
    sketches = {entry: cache.sketch(entry.digest) for entry in entries}
    weights = {entry: own_weights(entry.scored.weights, public) for entry in entries if entry.scored}
    # Two teams that leave a task to the baseline give the same answers, and neither has copied the other.
    unchanged = {e: {part for one in baselines for part in copied_parts(sketches[e], one)} for e in entries}
    twins: dict[tuple[Entry, str], list[tuple[Entry, str]]] = defaultdict(list)
    for pair in combinations(entries, 2):
        one, other = pair
        if one.team == other.team:
            continue
        shares, excused = copied_parts(sketches[one], sketches[other]), unchanged[one] & unchanged[other]
        alike = [f"{share:.0%} of its {part}" for part, share in shares.items() if part not in excused]
        found = (
            {"same_predictions": f"On a sample of images, {' and '.join(alike)} are those"} if alike else {}
        )
        if one.digest == other.digest:
            found = {"same_file": "It is the same file as that"}
        elif weights[one] & weights[other]:
            found["same_weights"] = "It has a weights file that is identical to one"
        for code, words in found.items():
            twins[one, code].append((other, words))
            twins[other, code].append((one, words))
    for (entry, code), others in twins.items():
        first, words = others[0]
        ours, theirs = entry.upload.place, first.upload.place
        # The first to upload is cleared when all who came after it are disqualified.
        if ours < theirs and not entry.disqualification and all(twin.disqualification for twin, _ in others):
            continue
        is_known = entry.upload.uploaded and first.upload.uploaded and ours[0] != theirs[0]
        when = f", which came {'later' if ours < theirs else 'earlier'}" if is_known else ""
        more = f" {len(others) - 1} more uploads of other teams match it too." if others[1:] else ""
        key = [twin.digest for twin, _ in (others if ours < theirs else others[:1])]
        entry.find(code, f"{words} of {first}{when}.{more}", key=key)


def check_teams(entries: Sequence[Entry]) -> None:
    """The challenge disqualifies teams, so one failed rerun is a question about the team's other uploads."""
    for failed in entries:
        if any(one.from_rerun and one.excludes for one in failed.findings) and not failed.is_ranked:
            for entry in entries:
                if entry.team == failed.team and entry is not failed:
                    entry.find(
                        "team_failed", "Another upload of this team failed its rerun.", key=failed.digest
                    )


def check_decisions(entries: Sequence[Entry]) -> None:
    """A disqualification or a correction is a question again once a finding that it answered is gone."""
    standing = {finding.id for entry in entries for finding in entry.findings}

    def lost(decision: Decision) -> list[str]:
        return [one for one in decision.questions if one not in standing and code_of(one) not in PROCEDURAL]

    for entry in entries:
        for decision in filter(None, [entry.disqualification or entry.latest("correct")]):
            if gone := lost(decision):
                text = f"The decision of {decision.date} to {decision.decision} answered {', '.join(gone)}"
                entry.find(OUTDATED, f"{text}, which is no longer found.")
