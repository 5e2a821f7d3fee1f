"""Putting the ranking together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import msgspec

from mumu.bundle.settings import Settings, is_sample, load_settings
from mumu.ranking import admission
from mumu.ranking.awards import give_honours
from mumu.ranking.copies import SAME_WEIGHTS, PublicModels, check_copies
from mumu.ranking.criteria import ranking_rules
from mumu.ranking.entries import Entry
from mumu.ranking.jury import HASH_LENGTH, Decision, read_jury, refuse_secrets
from mumu.ranking.order import Contender, in_order
from mumu.ranking.registration import Registration, comparable, read_registration
from mumu.ranking.reruns import read_reruns, weigh_audits, weigh_reruns
from mumu.ranking.results import NO_REGISTRATION, LeftOut, Question, Ranking, RerunRow, UploadRow
from mumu.ranking.score_cache import ScoreCache
from mumu.ranking.standings import list_standings
from mumu.ranking.uploads import find_uploads, lost_uploads, passed_over
from mumu_scoring import MumuError, Reference, Rules, SubmissionError
from mumu_scoring.common.cache import cache_entry
from mumu_scoring.common.errors import listed
from mumu_scoring.common.files import value_digest
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.text_rules import normalize_label, without_qualifier


@dataclass(frozen=True, kw_only=True)
class RankingOptions:
    cache: Path
    teams: Path | None = None
    verdicts: Path | None = None
    resamples: int = 1000
    seed: int = 0
    efficiency_floor: float | None = None
    include_unfinished: bool = False
    jury: Path | None = None
    settings: Settings | None = None
    phase: str = "private_test"
    baselines: Sequence[Path] = ()


def rank_submissions(
    paths: Sequence[Path], reference: Reference, options: RankingOptions, progress: Progress = no_progress
) -> Ranking:
    if reference.gaps:
        raise MumuError(
            f"Ranking needs a final score, which the reference cannot give: {'; '.join(reference.gaps)}."
        )
    with cache_entry(options.cache.resolve()):
        return _rank(paths, ScoreCache(options.cache, reference), options, progress)


def _rank(paths: Sequence[Path], cache: ScoreCache, options: RankingOptions, progress: Progress) -> Ranking:
    reference, settings = cache.reference, options.settings or load_settings()
    if options.phase not in (phases := settings.phases.enabled()):
        raise MumuError(f'The phase "{options.phase}" is none of {", ".join(phases)}.')
    phase = None if is_sample(phases[options.phase].end) else phases[options.phase]
    rules, notes = _rules_in_force(reference, options)
    registration = read_registration(options.teams) if options.teams else None
    notes += registration.notes if registration else [NO_REGISTRATION]
    reruns = read_reruns(options.verdicts) if options.verdicts else {}
    uploads = sorted([*find_uploads(paths), *lost_uploads(paths)], key=lambda upload: upload.place)
    if others := passed_over(paths, uploads):
        notes.append(f"These are no ZIP and no record of one, so they were not ranked: {listed(others)}.")
    entries = admission.make_entries(uploads, registration, phase)
    if phase:
        admission.check_limits(entries, phase)
    if registration and (strangers := {entry.team for entry in entries if entry.unscored_because}):
        notes.append(f"These accounts are not in the registration list: {listed(sorted(strangers))}.")
    as_written = read_jury(options.jury) if options.jury else []
    _check_reasons(as_written, entries, registration, reference, settings, options.jury)
    decisions = [_assign(decision, entries, rules, options.jury) for decision in as_written]
    public = PublicModels(options.baselines, cache)

    distinct = [entry for entry in entries if not entry.repeats and not entry.unscored_because]
    admission.score_entries(distinct, cache, options.include_unfinished, progress)
    admission.check_conduct(entries, registration, phase)
    scored = [entry for entry in entries if entry.scored]
    for entry in scored:
        entry.reruns = reruns.get(entry.digest, [])
        weigh_reruns(entry, reference)
        weigh_audits(entry, reference)
        admission.check_sizes(entry, rules)
    check_copies(scored, cache, public, progress)
    admission.check_teams(scored)
    admission.check_decisions(scored)
    left_out = [
        LeftOut(entry.team, entry.upload.name, _why_left_out(entry))
        for entry in entries
        if not entry.is_ranked
    ]
    if len(left_out) == len(entries):
        reasons = "".join(f"\n{left.submission}: {left.reason}" for left in left_out)
        raise SubmissionError(f"No submission can be ranked.{reasons}")

    contenders = {entry: Contender(entry, entry.model_info(), rules) for entry in scored}
    ranked = in_order(contenders[entry] for entry in scored if entry.is_ranked)
    standings = list_standings(ranked, cache, options.resamples, options.seed)
    for row in standings:
        row.affiliation = registration.affiliation_of(row.team) if registration else ""
    students = {entry.team for entry in entries if registration and registration.is_student_team(entry.team)}
    jury_awards = {decision.award: decision for decision in decisions if decision.award}
    prizes, awards, holds_up = give_honours(ranked, entries, standings, students, jury_awards)
    finals = {entry: contender.scores["final"] for entry, contender in contenders.items()}
    ranks = {row.submission: row.rank for row in standings}
    if unused := reruns.keys() - {entry.digest for entry in entries}:
        notes.append(
            f"{len(unused)} of the verdicts belong to none of these files. Rerun the very ZIP that is ranked."
        )
    return Ranking(
        title=settings.title,
        ranking=standings,
        prizes=prizes,
        awards=awards,
        left_out=left_out,
        uploads=[
            _upload_row(entry, ranks.get(entry.upload.name), finals.get(entry), holds_up.get(entry, []))
            for entry in entries
        ],
        decisions=decisions,
        jury_file=str(options.jury.resolve()) if options.jury else None,
        jury_sha256=value_digest(as_written),
        notes=[*notes, *_notes(scored, options)],
        rules=ranking_rules(rules),
        preset=rules.efficiency.preset,
        resamples=options.resamples,
        seed=options.seed,
        signature=next(entry.scored.signature for entry in scored if entry.scored),
    )


def _rules_in_force(reference: Reference, options: RankingOptions) -> tuple[Rules, list[str]]:
    rules, floor = reference.rules, options.efficiency_floor
    notes = list(reference.notes)
    if any(higher < lower for higher, lower in pairwise(rules.prizes.amounts)):
        notes.append(
            "A lower place gets more money than a higher one. Check prizes.amounts for a comma in a number."
        )
    if floor is not None and floor != rules.prizes.efficiency_floor:
        notes.append(
            f"--efficiency-floor is {floor:g}, but the prizes page states {rules.prizes.efficiency_floor:g}."
        )
        rules = msgspec.structs.replace(
            rules, prizes=msgspec.structs.replace(rules.prizes, efficiency_floor=floor)
        )
    return rules, notes


def _check_reasons(
    decisions: Sequence[Decision],
    entries: Sequence[Entry],
    registration: Registration | None,
    reference: Reference,
    settings: Settings,
    path: Path | None,
) -> None:
    members = registration.members.values() if registration else ()
    accounts = {entry.upload.record.owner for entry in entries} | {member.username for member in members}
    novel = [category for category in reference.categories if category.novel]
    names = {
        name
        for category in novel
        for name in (without_qualifier(normalize_label(category.name)), *category.synonyms)
    }
    refuse_secrets(decisions, "hidden category", names, settings.public_names, path)
    if registration:
        public = [text for member in members for text in (member.team, member.affiliation)]
        refuse_secrets(decisions, "account", accounts, public, path)


def _assign(given: Decision, entries: Sequence[Entry], rules: Rules, path: Path | None) -> Decision:
    """Give a decision to the uploads that it is about, with its names spelled as in the ranking."""
    names = {"team": [entry.team for entry in entries], "award": rules.prizes.awards}
    spelled = {}
    for key, choices in names.items():
        name, spellings = getattr(given, key), {comparable(choice): choice for choice in choices}
        if name and comparable(name) not in spellings:
            raise MumuError(f'{path}: there is no {key} "{name}".{did_you_mean(name, choices)}')
        spelled[key] = spellings.get(comparable(name), "")
    decision = msgspec.structs.replace(given, **spelled)
    of_team = [entry for entry in entries if entry.team == decision.team]
    subjects = [entry for entry in of_team if entry.digest.startswith(decision.upload)]
    if decision.team and not subjects:
        hashes = listed(f"{entry.digest[:HASH_LENGTH]} (upload {entry.upload.name})" for entry in of_team)
        raise MumuError(
            f"{path}: the decision of {decision.date} to {decision.decision} names the upload "
            f'{decision.upload}, but "{decision.team}" has only {hashes}. Correct the entry, or remove it.'
        )
    for entry in subjects:
        entry.decisions.append(decision)
    return decision


def _why_left_out(entry: Entry) -> str:
    if entry.repeats:
        return f"It is the same file as upload {entry.repeats.upload.name}, and counts once."
    if decision := entry.disqualification:
        return f"Disqualified on {decision.date}: {decision.reason}"
    return entry.unscored_because or " ".join(finding.text for finding in entry.exclusions)


def _upload_row(entry: Entry, rank: int | None, final: float | None, holds_up: list[str]) -> UploadRow:
    still_open = entry.open_questions
    outcome = "ranked" if rank else "not its team's best" if entry.is_ranked else "left out"
    return UploadRow(
        submission=entry.upload.name,
        team=entry.team,
        sha256=entry.digest,
        account=entry.upload.record.owner,
        is_registered=entry.is_registered,
        uploaded=entry.upload.uploaded,
        outcome="repeated" if entry.repeats else "disqualified" if entry.disqualification else outcome,
        final=final,
        questions=[
            Question(
                finding.id, finding.text, finding.excludes, finding in still_open, entry.is_answered(finding)
            )
            for finding in entry.findings
        ],
        reruns=[
            RerunRow(
                rerun.name,
                rerun.page,
                verdict.verdict,
                verdict.date,
                rerun.coverage,
                bool(verdict.audit),
                rerun is entry.rerun,
            )
            for rerun in entry.reruns
            if (verdict := rerun.verdict)
        ],
        holds_up=holds_up,
    )


def _notes(scored: Sequence[Entry], options: RankingOptions) -> Iterator[str]:
    for entry in (entry for entry in scored if entry.open_questions or entry.exclusions):
        decision = entry.latest("accept", "settle", "correct", "choose")
        if decision and not {finding.id for finding in entry.findings} & set(decision.questions):
            yield (
                f"The decision of {decision.date} to {decision.decision} answers nothing that was found "
                f"about {entry}. Copy the line `questions` from the template."
            )
    if not options.settings:
        yield "The phase's dates and caps are not known. Name the bundle's settings with --settings."
    if not options.baselines and any(entry.is_asked(SAME_WEIGHTS) for entry in scored):
        yield "No --baseline was given, so a public model that a team left unchanged counts as its own."
    audits = (rerun.verdict.audit for entry in scored for rerun in entry.reruns)
    if len({audit.reference_sha256 for audit in audits if audit}) > 1:
        yield "The audits were not all scored against one reference. After a correction, judge each again."
    devices = {entry.rerun.verdict.measured.device for entry in scored if entry.rerun} - {None}
    if len(devices) > 1:
        yield f"Memory figures differ by device, and these come from {', '.join(sorted(map(str, devices)))}."
