"""Prizes, and the candidates for the awards."""

from collections.abc import Sequence

from mumu.ranking.entries import Entry
from mumu.ranking.registration import Registration
from mumu.ranking.results import Award, Candidate, Prize, Standing
from mumu_scoring.rules import Prizes

_CANDIDATES = 3


def list_prizes(standings: Sequence[Standing], prizes: Prizes) -> list[Prize]:
    listed = []
    for position, (standing, amount) in enumerate(zip(standings, prizes.amounts, strict=False)):
        questions = [*standing.flags, *([] if standing.verdict else ["It has not been rerun yet."])]
        above = standings[position - 1] if position else None
        if above and above.lead and above.lead.within_noise:
            questions.append(f'Its gap to "{above.team}" is within noise.')
        if standing.lead and standing.lead.within_noise:
            questions.append(f'Its lead over "{standing.lead.over}" is within noise.')
        listed.append(Prize(standing.rank, standing.team, amount, prizes.currency, questions))
    return listed


def list_awards(
    standings: Sequence[Standing],
    entries: Sequence[Entry],
    registration: Registration | None,
    prizes: Prizes,
    efficiency_floor: float,
) -> list[Award]:
    known = [
        _best_efficiency(standings, efficiency_floor),
        _best_architecture(entries),
        _best_student_team(standings, registration),
    ]
    by_name = {award.name: award for award in known}
    return [by_name.get(name) or Award(name, "The jury decides.", []) for name in prizes.awards]


def _before_efficiency(standing: Standing) -> float:
    return standing.scores["final"] / standing.scores["efficiency"] if standing.scores["efficiency"] else 0


def _best_efficiency(standings: Sequence[Standing], floor: float) -> Award:
    least = floor * max(map(_before_efficiency, standings))
    good_enough = [standing for standing in standings if _before_efficiency(standing) >= least]
    candidates = [
        Candidate(
            standing.team,
            f"E is {standing.scores['efficiency']:.4f} by {'measured' if standing.measured else 'declared'} "
            f"figures, with {_before_efficiency(standing):.2f} points before E.",
        )
        for standing in sorted(good_enough, key=lambda standing: -standing.scores["efficiency"])[:_CANDIDATES]
    ]
    rule = f"The highest E among teams with {floor:.0%} or more of the best score before E, then the rank."
    return Award("Best Efficiency", rule, candidates)


def _best_student_team(standings: Sequence[Standing], registration: Registration | None) -> Award:
    students = [
        standing for standing in standings if registration and registration.is_student_team(standing.team)
    ]
    candidates = [Candidate(standing.team, f"Rank {standing.rank}.") for standing in students[:_CANDIDATES]]
    rule = "The highest rank among teams whose every row in the registration list says yes under Student."
    return Award("Best Student Team", rule, candidates)


def _best_architecture(entries: Sequence[Entry]) -> Award:
    candidates = []
    for entry in entries:
        measurements = entry.verdict.measurements if entry.verdict else None
        if measurements and (model := measurements.model):
            largest = sorted(model.components, key=lambda component: -component.parameters)[:_CANDIDATES]
            parts = ", ".join(f"{component.name} {component.parameters / 1e6:.1f} M" for component in largest)
            evidence = f"Image encoders that saw the pixels: {len(model.encoders)}. Largest parts: {parts}."
            candidates.append(Candidate(entry.team, evidence))
    rule = "The jury decides. This is what the reruns showed, in order of rank; each rerun's page has more."
    return Award("Best Unified Architecture", rule, candidates)
