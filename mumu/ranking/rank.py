"""Putting the ranking together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import msgspec

from mumu.bundle.settings import Settings, load_settings
from mumu.ranking import admission
from mumu.ranking.awards import Awarding, give_honours
from mumu.ranking.copies import public_answers, public_weights
from mumu.ranking.criteria import ranking_rules
from mumu.ranking.entries import Entry
from mumu.ranking.jury import Decision, read_jury, refuse_secrets
from mumu.ranking.registration import Registration, comparable, read_registration
from mumu.ranking.reruns import read_reruns, weigh_audits, weigh_reruns
from mumu.ranking.results import NO_REGISTRATION, LeftOut, Question, Ranking, RerunRow, UploadRow
from mumu.ranking.score_cache import ScoreCache
from mumu.ranking.standings import list_contenders, list_standings
from mumu.ranking.uploads import find_uploads, passed_over
from mumu_scoring import MumuError, Reference, Rules, SubmissionError
from mumu_scoring.common.errors import listed
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.text_rules import normalize_label, without_qualifier


@dataclass(frozen=True)
class RankingOptions:
    cache: Path
    teams: Path | None = None
    verdicts: Path | None = None
    resamples: int = 1000
    seed: int = 0
    efficiency_floor: float | None = None
    include_unfinished: bool = False
    jury: Path | None = None
    settings: Path | None = None
    phase: str = "private_test"
    baselines: Sequence[Path] = ()


def rank_submissions(
    paths: Sequence[Path], reference: Reference, options: RankingOptions, progress: Progress = no_progress
) -> Ranking:
    if reference.gaps:
        raise MumuError(
            f"Ranking needs a final score, which the reference cannot give: {'; '.join(reference.gaps)}."
        )
    settings = load_settings(options.settings)
    if options.phase not in (phases := settings.phases.enabled()):
        raise MumuError(f'The phase "{options.phase}" is none of {", ".join(phases)}.')
    rules, notes = _rules_in_force(reference, options)
    registration = read_registration(options.teams) if options.teams else None
    notes += registration.notes if registration else [NO_REGISTRATION]
    reruns = read_reruns(options.verdicts) if options.verdicts else {}
    public = public_weights(options.baselines, rules)
    cache = ScoreCache(options.cache, reference)
    uploads = find_uploads(paths)
    if others := passed_over(paths, uploads):
        notes.append(f"These are no ZIP and no record of one, so they were not ranked: {listed(others)}.")
    entries = admission.make_entries(uploads, registration, cache)
    if registration and (strangers := {one.team for one in entries if one.unscored_because}):
        notes.append(f"These accounts are not in the registration list: {listed(sorted(strangers))}.")
    decisions = read_jury(options.jury) if options.jury else []
    _check_reasons(decisions, entries, registration, reference, settings, options.jury)
    decisions = _assign(decisions, entries, rules, options.jury, notes)

    distinct = [entry for entry in entries if not entry.repeats and not entry.unscored_because]
    admission.score_entries(distinct, cache, options.include_unfinished, progress)
    admission.check_conduct(entries, registration, phases[options.phase] if options.settings else None)
    scored = [entry for entry in entries if entry.scored]
    for entry in scored:
        entry.reruns = reruns.get(entry.digest, [])
        weigh_reruns(entry, reference)
        admission.check_sizes(entry, rules)
    weigh_audits(scored, reference)
    admission.check_copies(scored, cache, public, public_answers(options.baselines, reference))
    admission.check_teams(scored)
    admission.check_decisions(scored)
    left_out = [
        LeftOut(one.team, one.upload.name, _why_left_out(one)) for one in entries if not one.is_ranked
    ]
    if len(left_out) == len(entries):
        reasons = "".join(f"\n{left.submission}: {left.reason}" for left in left_out)
        raise SubmissionError(f"No submission can be ranked.{reasons}")

    ordered = list_contenders(scored, rules)
    standings = list_standings(ordered, cache, options.resamples, options.seed)
    for row in standings:
        row.affiliation = registration.affiliation_of(row.team) if registration else ""
    students = {row.team for row in standings if registration and registration.is_student_team(row.team)}
    awarding = Awarding(rules.prizes, students, {one.award: one for one in decisions if one.award})
    prizes, awards, holds_up = give_honours(ordered, standings, awarding)
    finals = {one.entry: one.scores["final"] for one in ordered if not one.condition}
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
            _upload_row(one, ranks.get(one.upload.name), finals.get(one), holds_up.get(one, []))
            for one in entries
        ],
        decisions=decisions,
        notes=[*notes, *_notes(scored, options)],
        rules=ranking_rules(rules),
        preset=rules.efficiency.preset,
        resamples=options.resamples,
        seed=options.seed,
        signature=next(one.entry.scored.signature for one in ordered if one.entry.scored),
    )


def _rules_in_force(reference: Reference, options: RankingOptions) -> tuple[Rules, list[str]]:
    rules, floor = reference.rules, options.efficiency_floor
    notes = ["The images are generated, so these scores say nothing about photos."] * reference.generated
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
    names = {name for one in novel for name in (without_qualifier(normalize_label(one.name)), *one.synonyms)}
    refuse_secrets(decisions, "hidden category", names, settings.public_names, path)
    if registration:
        public = [text for member in members for text in (member.team, member.affiliation)]
        refuse_secrets(decisions, "account", accounts, public, path)


def _assign(
    decisions: Sequence[Decision], entries: Sequence[Entry], rules: Rules, path: Path | None, notes: list[str]
) -> list[Decision]:
    """Give each upload its decisions. Returns those that apply, with names spelled as in the ranking."""
    teams = {comparable(entry.team): entry.team for entry in entries}
    awards = {comparable(name): name for name in rules.prizes.awards}
    applied = []
    for given in decisions:
        spelled = {}
        for key, known in (("team", teams), ("award", awards)):
            if (name := getattr(given, key)) and comparable(name) not in known:
                raise MumuError(f'{path}: there is no {key} "{name}".{did_you_mean(name, known.values())}')
            spelled[key] = known.get(comparable(name), "")
        decision = msgspec.structs.replace(given, **spelled)
        own = [one for one in entries if one.team == decision.team and one.digest.startswith(decision.upload)]
        for entry in own:
            entry.decisions.append(decision)
        if own or not decision.team:
            applied.append(decision)
        else:
            notes.append(
                f"The decision of {decision.date} to {decision.decision} does not apply: "
                f'"{decision.team}" has no upload whose hash starts with {decision.upload}.'
            )
    return applied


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
            Question(one.id, one.text, one.excludes, one in still_open, entry.is_answered(one))
            for one in entry.findings
        ],
        reruns=[
            RerunRow(one.name, one.page, v.verdict, v.date, one.coverage, bool(v.audit), one is entry.rerun)
            for one in entry.reruns
            if (v := one.verdict)
        ],
        holds_up=holds_up,
    )


def _notes(scored: Sequence[Entry], options: RankingOptions) -> Iterator[str]:
    for entry in (one for one in scored if one.open_questions or one.exclusions):
        decision = entry.latest("accept", "settle", "correct", "choose")
        if decision and not {finding.id for finding in entry.findings} & set(decision.questions):
            yield (
                f"The decision of {decision.date} to {decision.decision} answers nothing that was found "
                f"about {entry}. Copy the line `questions` from the template."
            )
    if timeless := sum(entry.upload.uploaded is None for entry in scored) if options.settings else 0:
        yield f"{timeless} uploads have no time, so the deadline and the caps were not checked for them."
    if not options.settings:
        yield "No --settings were given, so the deadline and the caps on uploads were not checked."
    if not options.baselines and any(
        one.code == "same_weights" for entry in scored for one in entry.findings
    ):
        yield "No --baseline was given, so the public baseline's weights count as a team's own."
    audits = (rerun.verdict.audit for entry in scored for rerun in entry.reruns)
    if len({audit.reference_sha256 for audit in audits if audit}) > 1:
        yield "The audits were not all scored against one reference. After a correction, judge each again."
    devices = {entry.rerun.verdict.measured.device for entry in scored if entry.rerun} - {None}
    if len(devices) > 1:
        yield f"Memory figures differ by device, and these come from {', '.join(sorted(map(str, devices)))}."
    if len({msgspec.json.encode(entry.scored.signature) for entry in scored if entry.scored}) > 1:
        yield "The cache holds scores from different engine versions. Empty it and rank again."
