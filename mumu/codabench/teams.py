"""Approve the accounts of the registration list."""

from dataclasses import dataclass, field

from mumu.codabench.client import Platform
from mumu.codabench.resources import Participant
from mumu.ranking.registration import Registration, comparable


@dataclass
class Approval:
    approved: list[str] = field(default_factory=list)
    denied: list[str] = field(default_factory=list)
    """In the list, but an organizer has denied them on Codabench. That stands."""
    unlisted: list[str] = field(default_factory=list)
    """They wait for approval, and are not in the list."""
    not_applied: list[str] = field(default_factory=list)


def approve_teams(platform: Platform, competition: int, registration: Registration) -> Approval:
    platform.organized_competition(competition)
    participants = platform.ask(
        "GET", "/api/participants/", list[Participant], params={"competition": competition}
    )
    result, accounts = Approval(), {participant.username: participant for participant in participants}
    listed = set()
    for member in registration.members.values():
        # Codabench tells `Ada` from `ada`, so another spelling serves only if it is the only one.
        alike = [name for name in accounts if comparable(name) == comparable(member.username)]
        name = alike[0] if len(alike) == 1 else member.username
        listed.add(name)
        if name not in accounts:
            result.not_applied.append(name)
        elif accounts[name].status == "denied":
            result.denied.append(name)
        elif accounts[name].status != "approved":
            change = {"status": "approved"}
            platform.ask("PATCH", f"/api/participants/{accounts[name].id}/", dict, once=True, json=change)
            result.approved.append(name)
    result.unlisted += (
        name for name in accounts if accounts[name].status == "pending" and name not in listed
    )
    return result
