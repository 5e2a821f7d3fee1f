"""What changed between two rankings, and why."""

from collections.abc import Iterator

from mumu.ranking.results import Award, Change, Prize, Ranking, UploadRow

_SIGNED = {"rules": "The rules changed.", "reference": "The reference changed, as when a label is corrected."}


def list_changes(old: Ranking, new: Ranking) -> list[Change]:
    shared = [text for key, text in _SIGNED.items() if old.signature.get(key) != new.signature.get(key)]
    ranked, uploads = new.ranking + old.ranking, new.uploads + old.uploads
    teams = dict.fromkeys([row.team for row in ranked] + [row.team for row in uploads])
    causes = {team: list(_causes(team, old, new)) for team in teams}
    active = [f'"{team}"' for team in teams if causes[team]]
    indirect = shared or [f"It follows from what changed for {', '.join(active)}."] * bool(active)
    changes = []
    before = {honour.name: _holder(honour) for honour in old.honours}
    after = {honour.name: _holder(honour) for honour in new.honours}
    for name in {**after, **before}:
        if before.get(name) != after.get(name):
            involved = {honour.team for honour in (*old.honours, *new.honours) if honour.name == name}
            why = [f"{team}: {cause}" for team in teams if team in involved for cause in causes[team]]
            why += [
                f"The jury: {ruling.reason}"
                for ruling in new.decisions
                if ruling.award == name and not ruling.team
            ]
            what = f"{name}: from {before.get(name, 'nobody')} to {after.get(name, 'nobody')}"
            changes.append(Change(what, [*shared, *why] if why else indirect))
    for team in teams:
        was, now = _place(old, team), _place(new, team)
        if was != now:
            changes.append(Change(f"{team}: from {was} to {now}", [*shared, *causes[team]] or indirect))
        elif causes[team]:
            changes.append(Change(f"{team}: still {now}", causes[team]))
    return changes


def _holder(honour: Prize | Award) -> str:
    return (honour.team or "nobody") + " (provisional)" * honour.provisional


def _place(ranking: Ranking, team: str) -> str:
    rows = (row for row in ranking.ranking if row.team == team)
    return next((f"rank {row.rank} with {row.scores['final']:.4f}" for row in rows), "unranked")


def _causes(team: str, old: Ranking, new: Ranking) -> Iterator[str]:
    was, now = ([ruling for ruling in ranking.decisions if ruling.team == team] for ranking in (old, new))
    yield from (f"{added.summary} on {added.date}: {added.reason}" for added in now if added not in was)
    yield from (
        f"A decision is no longer in the jury's file: {gone.summary}." for gone in was if gone not in now
    )
    if not old.uploads:  # The first release did not list them.
        return
    before, after = (
        {(u.submission, u.sha256): u for u in ranking.uploads if u.team == team} for ranking in (old, new)
    )
    yield from (f"Upload {name} is gone." for name, _ in sorted(before.keys() - after.keys()))
    for key, upload in after.items():
        if key in before:
            yield from (f"Upload {upload.submission}: {cause}" for cause in _news(before[key], upload))
        else:
            yield f"Upload {upload.submission} is new."


def _news(old: UploadRow, new: UploadRow) -> Iterator[str]:
    known = {(rerun.name, rerun.verdict, rerun.date) for rerun in old.reruns}
    for rerun in (run for run in new.reruns if (run.name, run.verdict, run.date) not in known):
        kind = "audit" if rerun.is_audit else "rerun"
        yield f"the {kind} {rerun.name} has the new verdict {rerun.verdict}."
    for name in sorted({run.name for run in old.reruns} - {run.name for run in new.reruns}):
        yield f"the verdict {name} is gone."
    was, now = ({question.id: question for question in upload.questions} for upload in (old, new))
    yield from (f"new finding. {now[key].text}" for key in now if key not in was)
    yield from (f"no longer found. {was[key].text}" for key in was if key not in now and was[key].excludes)
