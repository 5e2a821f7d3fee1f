"""Who gets each prize and award, and who would if an open question went the other way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mumu.ranking.criteria import BEST_ARCHITECTURE, BEST_EFFICIENCY, BEST_STUDENT_TEAM, award_rule
from mumu.ranking.entries import NOT_AUDITED, Entry
from mumu.ranking.jury import Decision
from mumu.ranking.order import Contender, best_of_each_team, by_efficiency
from mumu.ranking.results import Alternative, Award, Candidate, Prize, Standing
from mumu_scoring.rules import Prizes

_CANDIDATES = 3
_NO_AUDIT = "It was not run on an audit set, so fitting to the test images would not show."


@dataclass(frozen=True)
class Awarding:
    prizes: Prizes
    student_teams: set[str]
    jury_awards: dict[str, Decision]

    def candidates(self, ranked: Sequence[Contender], settled: set[Entry]) -> dict[str, list[Contender]]:
        """For the awards that a rule decides, the winner first. Only a settled upload sets the floor."""
        best = best_of_each_team(ranked)
        top = max((one.before_efficiency for one in ranked if one.entry in settled), default=0)
        good_enough = [one for one in best if one.before_efficiency >= self.prizes.efficiency_floor * top]
        return {
            BEST_EFFICIENCY: by_efficiency(good_enough),
            BEST_STUDENT_TEAM: [one for one in best if one.entry.team in self.student_teams],
        }

    def winners(self, ranked: Sequence[Contender], settled: set[Entry]) -> dict[str, Entry | None]:
        best, candidates = best_of_each_team(ranked), self.candidates(ranked, settled)
        lists = {f"Prize {place + 1}": best[place:] for place in range(len(self.prizes.amounts))}
        for name in self.prizes.awards:
            if decision := self.jury_awards.get(name):
                lists[name] = [one for one in ranked if decision in one.entry.decisions]
            else:
                lists[name] = candidates.get(name, [])
        return {name: own[0].entry if own else None for name, own in lists.items()}


def _scenarios(
    ordered: Sequence[Contender], ranked: list[Contender], settled: set[Entry]
) -> Iterator[tuple[Entry, str, list[Contender], set[Entry]]]:
    """Each way in which one upload's open questions can end: the upload, words for it, and the outcome."""
    counting, best = set(ranked), set(best_of_each_team(ranked))
    for contender in (one for one in ordered if one.entry.open_questions):
        entry = contender.entry
        if contender in counting:
            rest = [one for one in ranked if one.entry is not entry]
            yield entry, f"{entry} drops out", rest, settled
        if contender in best:
            rest = [one for one in ranked if one.entry.team != entry.team or one.entry in settled]
            yield entry, f'the unsettled uploads of "{entry.team}" drop out', rest, settled
        cleared = [one for one in ordered if one is contender or (one in counting and one.entry is not entry)]
        yield entry, f"{entry} {contender.condition or 'is cleared'}", cleared, settled | {entry}


def give_honours(
    ordered: Sequence[Contender], standings: Sequence[Standing], awarding: Awarding
) -> tuple[list[Prize], list[Award], dict[Entry, list[str]]]:
    """The prizes, the awards, and which of them each upload holds up. `ordered` has every contender."""
    ranked = [one for one in ordered if not one.condition and one.entry.is_ranked]
    settled = {one.entry for one in ranked if not one.entry.open_questions}
    winners, rules = awarding.winners(ranked, settled), awarding.prizes
    doubts: dict[str, dict[Entry, None]] = defaultdict(dict)
    otherwise: dict[str, dict[str | None, str]] = defaultdict(dict)
    for entry, condition, other_order, other_settled in _scenarios(ordered, ranked, settled):
        for name, winner in awarding.winners(other_order, other_settled).items():
            if winner is not winners[name]:
                doubts[name][entry] = None
                otherwise[name].setdefault(winner.team if winner else None, condition)

    def state(name: str, remarks: list[str], more: Sequence[str] = ()) -> dict[str, Any]:
        winner, questions = winners[name], list(more)
        if winner and winner in doubts[name]:
            questions += [finding.text for finding in winner.open_questions]
        questions += [
            f"It depends on the open questions about {one}." for one in doubts[name] if one is not winner
        ]
        if winner and winner.rerun and not winner.is_audited and not winner.is_asked(NOT_AUDITED):
            remarks = [*remarks, _NO_AUDIT]
        team = winner.team if winner else None
        others = [Alternative(other, words) for other, words in otherwise[name].items() if other != team]
        return {
            "team": team,
            "open_questions": questions,
            "provisional": bool(questions),
            "otherwise": others,
            "remarks": remarks,
        }

    prizes = [
        Prize(place, amount=amount, currency=rules.currency, **state(name, _remarks(standings, place)))
        for place, amount in enumerate(rules.amounts, start=1)
        if winners[name := f"Prize {place}"] or doubts[name]
    ]
    candidates, awards = awarding.candidates(ranked, settled), []
    for name in rules.awards:
        decision = awarding.jury_awards.get(name)
        more = [] if decision or name in candidates else ["The jury has not decided yet."]
        if decision and decision.decision == "award" and not winners[name]:
            more = ["The upload that the jury chose is not ranked. It must decide again."]
        shown = candidates[name][:_CANDIDATES] if name in candidates else best_of_each_team(ranked)
        listed = [
            Candidate(one.entry.team, text) for one in shown if (text := _evidence(name, one, standings))
        ]
        remarks = [f"The jury: {decision.reason}"] if decision else []
        awards.append(Award(name, award_rule(name, rules), listed, **state(name, remarks, more)))
    holds_up = defaultdict(list)
    for name, entries in doubts.items():
        for entry in entries:
            holds_up[entry].append(name)
    return prizes, awards, holds_up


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
