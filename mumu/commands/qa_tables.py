"""How `mumu qa` prints its results."""

from typing import TYPE_CHECKING, Any

from mumu.console import note, say, say_json, say_table

if TYPE_CHECKING:
    from mumu_tracks.grading.results import Result, Tally

_COLUMNS = ("Accuracy", "95% interval", "Chance", "Correct", "Total", "Unparsed", "Failed")


def one_or_several(results: list[dict[str, Any]]) -> dict[str, Any]:
    return results[0] if len(results) == 1 else {"results": results}


def show_results(results: "list[Result]", as_json: bool) -> None:
    if as_json:
        say_json(one_or_several([result.summary() for result in results]))
    for result in results:
        if as_json:
            for remark in _remarks(result):
                note(remark)
        else:
            _show_result(result)


def show_overview(results: "list[Result]") -> None:
    rows = []
    for result in results:
        labels = ["partial"] * result.partial + ["samples"] * result.samples
        labels += ["counts by strict extraction"] * (result.extraction == "strict")
        accuracies = {name: totals.accuracy for name, totals in result.by_extraction.items()}
        accuracies[result.extraction] = result.accuracy
        both = [
            "-" if accuracies.get(name) is None else f"{accuracies[name]:.2%}"
            for name in ("official", "strict")
        ]
        differing = "-" if result.read_differently is None else f"{result.read_differently:,}"
        rows.append(
            (
                result.title,
                result.context.model.name,
                *both,
                differing,
                *_cells(result)[1:],
                ", ".join(labels),
            )
        )
    say_table(("Track", "Model", "Official", "Strict", "Read differently", *_COLUMNS[1:], ""), rows)


def _show_result(result: "Result") -> None:
    say(result.title)
    for name, text in result.facts().items():
        say(f"  {name}: {text}")
    say()
    rows = [
        (name if group == "subject" else f"{group}: {name}", *_cells(tally))
        for group, tallies in result.breakdowns.items()
        for name, tally in tallies.items()
    ]
    say_table(
        ("Subject", *_COLUMNS), [*rows, ("ALL (partial)" if result.partial else "ALL", *_cells(result))]
    )
    say("".join(f"\n{remark}" for remark in _remarks(result)))


def _remarks(result: "Result") -> list[str]:
    return list(filter(None, [result.comparison(), *result.cautions()]))


def _cells(tally: "Tally") -> tuple[str, ...]:
    counts = tuple(f"{count:,}" for count in (tally.total, tally.unparsed, tally.errors))
    if tally.interval is None or tally.correct is None:
        return "-", "-", f"{tally.chance:.1%}", "-", *counts
    interval = f"{100 * tally.interval[0]:.1f} to {tally.interval[1]:.1%}"
    return f"{tally.accuracy:.2%}", interval, f"{tally.chance:.1%}", f"{round(tally.correct, 2):,}", *counts
