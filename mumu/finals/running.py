"""Ranking and checking in turn, until only the jury's questions are left."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mumu.bundle.record import read_competition_record
from mumu.bundle.settings import Settings
from mumu.finals.checks import Checks
from mumu.ranking.jury_forms import TEMPLATE_FILE, add_questions, check_template, write_template
from mumu.ranking.rank import RankingOptions, rank_submissions
from mumu.ranking.registration import read_registration
from mumu.ranking.results import Ranking
from mumu.ranking.uploads import find_uploads
from mumu.ranking.writing import RANKING, UNFINISHED_FILE, write_ranking
from mumu.reproduce import Options
from mumu_data.challenge import AUDIT, PRIVATE_TEST, load_challenge
from mumu_scoring import MumuError, Rules, load_rules, prepare_reference
from mumu_scoring.common.outputs import SharedFolderKind, claim_output
from mumu_scoring.common.progress import Progress, no_progress

JURY_FILE = "jury.yaml"
_VERDICTS, _REFERENCES, _CACHE = "verdicts", "references", "cache"
_FINALS = SharedFolderKind(
    "finals",
    lambda folder: (folder / UNFINISHED_FILE).exists() or RANKING.recognise(folder),
    members=(*RANKING.members, _VERDICTS, _REFERENCES, _CACHE),
)
_NO_AUDIT_SET = "The challenge has no audit set, so the jury must waive the audit of each contender."
_NO_RECORD = "No bundle was built from this challenge, so the default rules apply. Name others with --rules."


@dataclass(frozen=True, kw_only=True)
class FinalsOptions:
    teams: Path | None = None
    jury: Path | None = None
    settings: Settings | None = None
    """These and the rules replace what `mumu bundle` recorded with the challenge."""
    rules: Rules | None = None
    baselines: Sequence[Path] = ()
    include_unfinished: bool = False
    appeals: Sequence[str] = ()
    reproduction: Options = field(default_factory=Options)


def run_finals(
    pulled: Path, challenge_folder: Path, out: Path, options: FinalsOptions, progress: Progress = no_progress
) -> tuple[Ranking, Path]:
    """The ranking, and the file that holds the open questions."""
    challenge, record = load_challenge(challenge_folder), read_competition_record(challenge_folder)
    rules = options.rules or (record.rules if record else load_rules())
    splits = [PRIVATE_TEST, AUDIT] if AUDIT in challenge.split_names else [PRIVATE_TEST]
    notes = [_NO_AUDIT_SET] * (AUDIT not in splits) + [_NO_RECORD] * (not record and not options.rules)
    jury = options.jury or out / JURY_FILE
    if options.jury and not jury.exists():
        raise MumuError(f"There is no jury's file at {jury}. Leave out --jury to get a new one.")
    # Preparing a reference can take hours, so these fail first.
    uploads = find_uploads([pulled])
    if options.teams:
        read_registration(options.teams)
    check_template(out)
    with claim_output(out, _FINALS, [pulled, challenge_folder, options.teams, jury, *options.baselines]):
        (out / UNFINISHED_FILE).touch()
        folders = {name: out / _REFERENCES / name for name in splits}
        if (
            record
            and record.rules == rules
            and record.reference_folder(challenge_folder, PRIVATE_TEST).is_dir()
        ):
            folders[PRIVATE_TEST] = record.reference_folder(challenge_folder, PRIVATE_TEST)
        references = {
            name: prepare_reference(
                challenge.split(name).folder, folder, rules=rules, hidden=True, progress=progress
            )
            for name, folder in folders.items()
        }
        checks = Checks(
            uploads, challenge_folder, references, out / _VERDICTS, options.reproduction, progress
        )
        checks.judge_stale_verdicts()
        for name in options.appeals:
            checks.hear_appeal(name)
        ranking_options = RankingOptions(
            cache=out / _CACHE,
            teams=options.teams,
            jury=jury if jury.exists() else None,
            settings=options.settings or (record.settings if record else None),
            baselines=options.baselines,
            include_unfinished=options.include_unfinished,
        )
        while True:
            ranking_options = replace(ranking_options, verdicts=checks.folder if checks.verdicts() else None)
            ranking = rank_submissions([pulled], references[PRIVATE_TEST], ranking_options, progress)
            if not checks.run_missing(ranking):
                break
        ranking.notes += notes
        ranking.jury_file = str(jury.resolve())
        ranking = write_ranking(ranking, out)
        (out / TEMPLATE_FILE).unlink(missing_ok=True)
        if add_questions(ranking, jury):
            return ranking, jury
        write_template(ranking, out)
        return ranking, out / TEMPLATE_FILE
