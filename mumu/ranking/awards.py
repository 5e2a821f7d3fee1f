"""Who gets each prize and award. One is provisional while any contender for it has an open question."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from mumu.ranking.criteria import BEST_ARCHITECTURE, BEST_EFFICIENCY, BEST_STUDENT_TEAM, award_rule
from mumu.ranking.entries import SEVERAL_RERUNS, Entry, known
from mumu.ranking.jury import NOT_RERUN, Decision
from mumu.ranking.order import Contender, best_of_each_team, by_efficiency, in_order
from mumu.ranking.results import Alternative, Award, Candidate, Prize, Standing
from mumu_scoring.common.errors import listed
from mumu_scoring.rules import Prizes

_CANDIDATES = 3


class _Race(NamedTuple):
    order: list[Contender]
    """The teams' ranked uploads that are eligible, the winner first."""
    contenders: list[Entry]
    """The uploads whose open questions keep it provisional."""
    fallback: Entry | None = None
    """Who wins if every upload in doubt drops out."""


class _Field:
    """The ranked uploads, and each upload with an open question at the lowest costs that it may end with."""

    def __init__(self, ranked: Sequence[Contender], entries: Sequence[Entry]) -> None:
        self.best = best_of_each_team(ranked)
        self.undoubted = {contender for contender in ranked if not contender.entry.is_in_doubt}
        self.unscored = [entry for entry in entries if entry.open_questions and not entry.scored]
        shares = _lowest_measured_shares(ranked)
        best_cases = [
            Contender(entry, entry.model_info(_lowest_costs(entry, shares)), ranked[0].rules)
            for entry in entries
            if entry.open_questions and entry.scored
        ]
        self.everyone = in_order([*best_cases, *ranked])

    def race(self, eligible: Sequence[Contender], place: int = 1) -> _Race:
        """The contenders for a place are all who come before that many teams are beyond doubt."""
        counting = {c.entry.team: c for c in reversed(self.everyone) if c in self.undoubted}
        position = {contender: number for number, contender in enumerate(self.everyone)}
        last_reached, passed = dict[str, int](), list[Entry]()
        for contender in eligible:
            team = contender.entry.team
            if len(passed) < place and position[contender] <= position[counting.get(team, contender)]:
                last_reached[team] = max(last_reached.get(team, 0), position[contender])
                passed += [contender.entry] * (contender in self.undoubted)
        # A team's better upload decides whether the one that was reached counts.
        reached = [c.entry for c in self.everyone if position[c] <= last_reached.get(c.entry.team, -1)]
        order = [contender for contender in eligible if contender in self.best][place - 1 :]
        return _Race(order, [*reached, *self.unscored], next(iter(passed[place - 1 :]), None))

    def efficiency_race(self, floor: float) -> _Race:
        top = max((contender.before_efficiency for contender in self.undoubted), default=0)
        race = self.race(by_efficiency(c for c in self.everyone if c.before_efficiency >= floor * top))
        floor_setters = (c.entry for c in self.everyone if c.before_efficiency >= top)
        return race._replace(contenders=[*race.contenders, *floor_setters])


def _lowest_measured_shares(ranked: Sequence[Contender]) -> dict[str, float]:
    """For each cost, the lowest share of its declared figure that a rerun has measured."""
    shares = dict[str, float]()
    for entry in (contender.entry for contender in ranked):
        for name, value in entry.measured.items():
            shares[name] = min(shares.get(name, 1), value / getattr(entry.declared, name))
    return shares


def _lowest_costs(entry: Entry, shares: dict[str, float]) -> dict[str, float]:
    """Nobody may win for being the only one who was measured."""
    options = [known(entry.model_info())]
    if entry.rerun:
        options.append(known(entry.rerun.verdict.estimated))
    if entry.is_asked(NOT_RERUN):
        options.append({name: share * getattr(entry.declared, name) for name, share in shares.items()})
    if entry.is_asked(SEVERAL_RERUNS):
        options += [known(rerun.verdict.measured) for rerun in entry.reruns if not rerun.verdict.audit]
    return {name: min(option[name] for option in options if name in option) for name in options[0]}


def give_honours(
    ranked: Sequence[Contender],
    entries: Sequence[Entry],
    standings: Sequence[Standing],
    student_teams: set[str],
    jury_awards: dict[str, Decision],
) -> tuple[list[Prize], list[Award], dict[Entry, list[str]]]:
    """The prizes, the awards, and which of them each upload holds up."""
    field, rules = _Field(ranked, entries), ranked[0].rules.prizes
    holds_up = defaultdict(list)

    def state(name: str, race: _Race, remarks: list[str], more: Sequence[str] = ()) -> dict[str, Any]:
        winner = race.order[0].entry if race.order else None
        waiting = list(dict.fromkeys(entry for entry in race.contenders if entry.open_questions))
        for entry in waiting:
            holds_up[entry].append(name)
        questions = [*more, *(finding.text for finding in (winner.open_questions if winner else ()))]
        if rivals := [entry for entry in waiting if entry is not winner]:
            questions.append(f"It depends on the open questions about {listed(rivals)}.")
        team, otherwise = winner.team if winner else None, []
        if questions and race.fallback and race.fallback.team != team:
            otherwise = [Alternative(race.fallback.team, "the uploads in doubt drop out")]
        return {
            "team": team,
            "open_questions": questions,
            "provisional": bool(questions),
            "otherwise": otherwise,
            "remarks": [*remarks, *(winner.waivers if winner else ())],
        }

    possible_teams = {entry.team for entry in (*(c.entry for c in field.everyone), *field.unscored)}
    prizes = []
    for place, amount in enumerate(rules.amounts[: len(possible_teams)], start=1):
        outcome = state(f"Prize {place}", field.race(field.everyone, place), _remarks(standings, place))
        prizes.append(Prize(place, amount=amount, currency=rules.currency, **outcome))
    awards = []
    for name in rules.awards:
        race, decision = _award_race(name, field, rules, student_teams), jury_awards.get(name)
        shown = race.order[:_CANDIDATES] if race else field.best
        candidates = [Candidate(c.entry.team, text) for c in shown if (text := _evidence(name, c, standings))]
        more = [] if race else ["The jury has not decided yet."]
        if decision:
            chosen = [contender for contender in ranked if decision in contender.entry.decisions]
            race = _Race(chosen, [contender.entry for contender in chosen])
            is_gone = decision.decision == "award" and not chosen
            more = ["The upload that the jury chose is not ranked. It must decide again."] * is_gone
        remarks = [f"The jury: {decision.reason}"] if decision else []
        outcome = state(name, race or _Race([], []), remarks, more)
        awards.append(Award(name, award_rule(name, rules), candidates, **outcome))
    return prizes, awards, holds_up


def _award_race(name: str, field: _Field, rules: Prizes, student_teams: set[str]) -> _Race | None:
    """None for an award that the jury decides."""
    if name == BEST_EFFICIENCY:
        return field.efficiency_race(rules.efficiency_floor)
    if name == BEST_STUDENT_TEAM:
        race = field.race([c for c in field.everyone if c.entry.team in student_teams])
        return race._replace(contenders=[entry for entry in race.contenders if entry.team in student_teams])
    return None


def _remarks(standings: Sequence[Standing], place: int) -> list[str]:
    """What a reader should know of a place, though it decides nothing."""
    remarks = []
    for row in standings[max(place - 2, 0) : place]:
        if (lead := row.lead) and place <= len(standings):
            side = f'lead over "{lead.over}"' if row.rank == place else f'gap to "{row.team}"'
            if lead.tie_break:
                remarks.append(f"Its {side} comes from a tie-break: {lead.tie_break}.")
            elif lead.within_noise:
                remarks.append(f"Its {side} is within noise.")
        if row.rank == place and row.rank_by_estimate:
            remarks.append(f"With the rerun's estimate of its costs, its rank is {row.rank_by_estimate}.")
    return remarks


def _evidence(award: str, contender: Contender, standings: Sequence[Standing]) -> str | None:
    entry = contender.entry
    if award == BEST_EFFICIENCY:
        efficiency, points = contender.scores["efficiency"], contender.before_efficiency
        return f"E is {efficiency:.4f}, with {points:.2f} points before E."
    if award == BEST_STUDENT_TEAM:
        return f"Rank {next(row.rank for row in standings if row.team == entry.team)}."
    measurements = entry.rerun.verdict.measurements if entry.rerun else None
    if award == BEST_ARCHITECTURE and measurements and (model := measurements.model):
        largest = sorted(model.components, key=lambda component: -component.parameters)[:_CANDIDATES]
        parts = ", ".join(f"{component.name} {component.parameters / 1e6:.3g} M" for component in largest)
        return f"Image encoders that saw the pixels: {len(model.encoders)}. Largest parts: {parts}."
    return None
