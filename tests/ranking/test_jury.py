import json

import pytest

from mumu.ranking.jury import read_jury
from mumu.ranking.jury_forms import TEMPLATE_FILE, add_questions, check_template, write_template
from mumu_scoring import MumuError
from mumu_scoring.reproduction.record import Isolation
from mumu_scoring.reproduction.verdict import Audit, Coverage, Figures, Run, fail, review
from tests.ranking.helpers import TEAMS, codes, decide, holders, open_ids, teams

BROKEN = [review("load_failed", "The predictor could not be loaded.")]


@pytest.fixture
def field(upload, judge):
    """Three honest teams that have passed their reruns."""
    for name, right, gflops in (("gold", 30, 10), ("silver", 26, 1), ("bronze", 10, 0.1)):
        judge(upload(name, range(right), gflops_224=gflops))


def test_a_review_holds_the_prizes_and_sets_no_floor(field, upload, judge, rank, jury):
    judge(upload("pasted", range(60)), "review", BROKEN)
    ranking = rank()
    assert list(holders(ranking).values())[:4] == ["pasted?", "gold?", "silver?", "silver?"]
    assert [[other.team for other in prize.otherwise] for prize in ranking.prizes] == [
        ["gold"],
        ["silver"],
        ["bronze"],
    ]
    decide(jury, ranking, "pasted", "disqualify")
    decide(jury, ranking, "bronze", "award", award="best unified architecture")
    assert list(holders(rank()).values()) == ["gold", "silver", "bronze", "silver", "bronze", "None"]


def test_a_question_that_no_prize_depends_on_holds_nothing(field, upload, judge, rank):
    judge(upload("last", range(5)), "review", BROKEN)
    assert not any(prize.provisional for prize in rank().prizes)


def test_only_contenders_hold_a_prize(upload, judge, rank):
    for right in (60, 55, 50, 40, 35):
        upload(str(right), range(right), peak_memory_gb=right / 10)
    assert [row.submission for row in rank().uploads if row.holds_up] == ["50", "55", "60"]
    judge(upload("60", range(60)), "review", BROKEN)
    assert [row.submission for row in rank().uploads if row.holds_up] == ["40", "50", "55", "60"]


def test_best_efficiency_waits_for_the_upload_that_sets_its_floor(field, upload, judge, rank):
    heavy = upload("heavy", range(60), gflops_224=5000)
    assert list(holders(rank()).values())[:4] == ["gold", "silver", "bronze", "heavy?"]
    judge(heavy, "fail", [fail("scores_differ", "B fell.")])
    assert holders(rank())["Best Efficiency"] == "silver"


def test_best_efficiency_waits_for_a_doubt_that_hides_a_teams_lighter_upload(field, upload, judge, rank):
    judge(upload("1", range(29), "both", gflops_224=10), "review", BROKEN)
    judge(upload("2", range(25), "both", gflops_224=0.5))
    assert holders(rank())["Best Efficiency"] == "silver?"


def test_two_doubtful_uploads_of_one_team_hold_the_places_below(field, upload, rank):
    upload("1", range(60), "twice")
    upload("2", range(50), "twice")
    assert list(holders(rank()).values())[:3] == ["twice?", "gold?", "silver?"]


def test_a_new_finding_opens_a_decision_again(field, upload, judge, rank, jury):
    memory = review("memory_understated", "Peak memory is 6 GB.")
    path = judge(upload("big", range(60)), "review", [memory])
    decide(jury, rank(), "big", "accept", questions=[])
    assert any("answers nothing" in note for note in rank().notes)
    decide(jury, rank(), "big", "settle")
    assert holders(rank())["Prize 1"] == "big"
    judge(path, "review", [memory, review("independent_models", "3 encoders.")])
    assert codes(rank(), "big") == ["independent_models"]
    judge(upload("big", range(59)), "review", [memory])
    with pytest.raises(MumuError, match='"big" has only'):
        rank()


def test_a_decision_about_no_upload_is_an_error(field, rank, jury):
    gold, silver = (row.sha256[:12] for row in rank().ranking[:2])
    for wrong in (f"{int(gold, 16) ^ 1:012x}", silver):
        jury.write_text(
            f"- {{team: gold, upload: {wrong}, decision: disqualify, reason: r, date: 2026-08-01}}"
        )
        with pytest.raises(MumuError, match=f'names the upload {wrong}, but "gold" has only {gold}'):
            rank()


def test_an_appeal_stands_beside_the_first_rerun(field, upload, judge, rank, jury):
    path = judge(upload("appellant", range(60)), "review", BROKEN, coverage=None)
    decide(jury, rank(), "appellant", "disqualify")
    assert holders(rank())["Prize 1"] == "gold"
    judge(path, folder="second")
    ranking = rank()
    assert holders(ranking)["Prize 1"] == "gold?" and "appellant" in ranking.prizes[0].open_questions[0]
    decide(jury, ranking, "appellant", "choose", rerun="second", date="2026-08-02")
    ranking = rank()
    assert codes(ranking, "appellant") == ["decision_outdated"]
    decide(jury, ranking, "appellant", "accept", date="2026-08-03")
    assert holders(rank())["Prize 1"] == "appellant"
    judge(path, "fail", [fail("scores_differ", "B fell.")], folder="third")
    assert codes(rank(), "appellant") == ["several_reruns"]
    decide(jury, ranking, "appellant", "choose", rerun="fourth", date="2026-08-04")
    with pytest.raises(MumuError, match='chose the rerun "fourth"'):
        rank()


def test_a_whole_rerun_replaces_a_sample_that_passed_but_none_that_failed(upload, judge, rank):
    for name, outcome in (("small", "pass"), ("caught", "fail")):
        path = judge(upload(name, range(len(name))), folder=f"{name}-whole")
        judge(
            path,
            outcome,
            [fail("scores_differ", "B fell.")] * (outcome == "fail"),
            coverage=Coverage(60, 2, 0),
        )
    ranking = rank()
    assert (codes(ranking, "small"), codes(ranking, "caught")) == ([], ["several_reruns"])


def test_only_accepting_brings_back_a_failed_rerun(field, upload, judge, rank, jury):
    judge(upload("unlucky", range(60)), "fail", [fail("timed_out", "No answer in time.")])
    ranking = rank()
    [failure] = (one.id for row in ranking.uploads for one in row.questions if one.excludes)
    decide(jury, ranking, "unlucky", "settle", questions=[failure])
    assert holders(rank())["Prize 1"] == "gold"
    decide(jury, ranking, "unlucky", "accept", questions=[failure])
    assert holders(rank())["Prize 1"] == "unlucky"


def test_a_failure_under_other_labels_holds_the_prize(field, upload, judge, rank):
    judge(upload("earlier", range(60)), "fail", [fail("scores_differ", "B fell.")], against=None)
    assert holders(rank())["Prize 1"] == "gold?"


def test_a_team_is_disqualified_with_all_its_uploads(field, upload, rank, jury):
    upload("1", range(60), "cheat")
    upload("2", range(50), "cheat")
    decide(jury, rank(), "1", "disqualify", upload="", reason="They labelled the test images.")
    ranking = rank()
    assert teams(ranking) == ["gold", "silver", "bronze"]
    assert {left.reason for left in ranking.left_out} == {
        "Disqualified on 2026-08-01: They labelled the test images."
    }


def test_an_acceptance_of_the_same_day_does_not_lift_a_disqualification_in_silence(field, rank, jury):
    decide(jury, ranking := rank(), "gold", "disqualify")
    decide(jury, ranking, "gold", "accept")
    ranking = rank()
    assert (holders(ranking)["Prize 1"], codes(ranking, "gold")) == ("gold?", ["decisions_conflict"])
    decide(jury, ranking, "gold", "disqualify")
    assert holders(rank())["Prize 1"] == "silver"


def test_an_estimated_cost_stays_open_until_the_jury_sets_it(field, upload, judge, rank, jury):
    path = upload("modest", range(30), gflops_224=0.001)
    judge(path, "review", [review("no_forward_224", "It is missing.")], estimated=Figures(gflops_224=71.6))
    ranking = rank()
    assert (ranking.ranking[0].team, ranking.ranking[0].rank_by_estimate) == ("modest", 3)
    assert "its rank is 3" in ranking.prizes[0].remarks[-1]
    decide(jury, ranking, "modest", "accept")
    ranking = rank()
    assert codes(ranking, "modest") == ["cost_estimated"]
    decide(jury, ranking, "modest", "correct", figures={"gflops_224": 71.6})
    ranking = rank()
    assert list(holders(ranking).values())[:3] == ["gold", "silver", "modest"]
    assert ranking.ranking[2].source_of("gflops_224") == "jury"
    judge(path, measured=Figures(gflops_224=20))
    ranking = rank()
    assert codes(ranking, "modest") == ["decision_outdated"]
    decide(jury, ranking, "modest", "correct", figures={"parameters_m": 501})
    assert "the limit is 500" in rank().left_out[0].reason


def test_a_drop_on_the_audit_set_is_a_question_and_every_winner_needs_an_audit(field, upload, judge, rank):
    path = judge(upload("fitted", range(60)), audited=False)
    assert (codes(rank(), "fitted"), holders(rank())["Prize 1"]) == (["not_audited"], "fitted?")
    reasons = [review("audit_drop", "A fell from 100 to 31."), review("crashed", "Image 17 shows a quokka.")]
    judge(path, "review", reasons, folder="audit", audit=Audit("0" * 64))
    ranking = rank()
    assert codes(ranking, "fitted") == ["audit_drop", "crashed"]
    assert "fell from 100" in ranking.prizes[0].open_questions[0] and "quokka" not in str(ranking)
    assert ranking.ranking[0].verdict == "pass"


def test_an_audit_of_a_few_images_stays_open(upload, judge, rank):
    def audit(folder, answered):
        run = Run(60, answered, answered, 0, "3.11", None, Isolation("none", ""))
        judge(path, folder=folder, audit=Audit(folder, images=40), run=run, coverage=None)
        return rank()

    path = judge(upload("sampled", range(60)), audited=False)
    assert codes(audit("none", 0), "sampled") == ["not_audited"]
    ranking = audit("few", 2)
    assert codes(ranking, "sampled") == ["small_sample"] and ranking.prizes[0].provisional
    assert (2, 40) in [rerun.coverage for rerun in ranking.uploads[0].reruns]
    ranking = audit("all", 40)
    assert codes(ranking, "sampled") == [] and any("one reference" in note for note in ranking.notes)


def test_an_acceptance_that_names_no_finding_is_pointed_out(field, upload, judge, rank, jury):
    judge(upload("failed", range(60)), "fail", [fail("scores_differ", "A fell.")])
    decide(jury, rank(), "failed", "accept", questions=[])
    assert any("answers nothing" in note for note in rank().notes)


def test_an_award_falls_with_its_upload_or_is_withheld(field, rank, jury):
    decide(jury, ranking := rank(), "gold", "award", award="Best Unified Architecture")
    decide(jury, ranking, "gold", "disqualify")
    assert holders(rank())["Best Unified Architecture"] == "None?"
    with jury.open("a") as file:
        file.write(
            "- {decision: withhold, award: Best Unified Architecture, reason: None fits., date: 2026-08-02}"
        )
    assert holders(rank())["Best Unified Architecture"] == "None"


def test_the_template_is_a_jury_file_that_no_team_can_write_into(tmp_path, upload, judge, rank, jury):
    forged = "\n- {team: No, decision: accept, reason: r, date: 2026-08-01}\u2028- x\x85\x00"
    judge(upload("1", range(60), 'No: "#1" 😀\x7f'), "review", [review("load_failed", forged)])
    write_template(ranking := rank(), tmp_path / "out")
    template = tmp_path / "out" / TEMPLATE_FILE
    assert read_jury(template) == [] and open_ids(ranking, "1")[0] in template.read_text()
    filled = template.read_text()
    for key, value in (("decision", "Settle"), ("reason", '"Fine: see #3"'), ("date", "2026-08-01")):
        filled = filled.replace(f'{key}: ""', f"{key}: {value}", 1)
    jury.write_text(filled + filled.replace(": ", ":\N{NO-BREAK SPACE}").replace("\n  ", "\n\xa0\xa0"))
    ranking = rank()
    assert not ranking.prizes[0].provisional and ranking.decisions[0].reason == "Fine: see #3"
    template.write_text(filled)
    with pytest.raises(MumuError, match="was filled in"):
        check_template(tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_new_questions_are_added_to_the_jurys_file_once(upload, judge, rank, jury, encoding):
    judge(upload("1", range(60)), "review", [*BROKEN, review("memory_cap", "Stopped.")])
    jury.write_text(
        typed
        := "# Notes by Zoë\n- {decision: withhold, award: Best Efficiency, reason: r, date: 2026-08-01}",
        encoding,
    )
    assert add_questions(ranking := rank(), jury) and add_questions(ranking, jury)
    text = jury.read_text(encoding="utf-8")
    assert (
        text.startswith(typed)
        and text.count('decision: ""') == 2
        and json.dumps(open_ids(ranking, "1")) in text
    )
    jury.write_text("[]")
    assert not add_questions(ranking, jury) and jury.read_text() == "[]"


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("Breaks rule # 3", None),
        ("Breaks rule #3", None),
        ("3 of its files break rule  # 3", None),
        ("Breaks rule\n    # 3 of the terms", None),
        ("!Breaks rule 3", None),
        ("Breaks rule#3\n  # A comment.", "Breaks rule#3"),
        ('"Breaks rule # 3"  # A comment.', "Breaks rule # 3"),
        (">\n    Breaks rule\n    # 3", "Breaks rule # 3"),
    ],
)
def test_no_part_of_a_reason_is_lost(jury, typed, reason):
    jury.write_text(f"- team: Bees\n  decision: accept  # at last\n  reason: {typed}\n  date: 2026-08-01\n")
    if reason:
        assert read_jury(jury)[0].reason == reason
    else:
        with pytest.raises(MumuError, match="line 3: YAML would drop"):
            read_jury(jury)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("decision: disqualify, team: Bees, date: 2026-08-01", "has no reason"),
        ("team: Bees, reason: r, date: 2026-08-01", "has no decision"),
        ("decision: disqualify, team: Bees, reason: r, date: 01/02/2026", "Write it as 2027-03-01"),
        ("decision: disqualify, team: Bes, reason: r, date: 2026-08-01", 'Did you mean "Bees"'),
        ("decision: disqualify, team: Bees, uplod: a, reason: r, date: 2026-08-01", "did you mean `upload`"),
        ("decision: disqualify, team: Bees, upload: 412, reason: r, date: 2026-08-01", "SHA-256"),
        ("decision: ban, team: Bees, reason: r, date: 2026-08-01", "choose from"),
        ("decision: settle, team: Bees, reason: r, date: 2026-08-01", "needs `questions`"),
        ("decision: accept, team: Bees, figures: {gflops_224: 1}, reason: r, date: 2026-08-01", "takes no"),
        ("decision: correct, figures: {gflops_224: 0,7}, reason: r, date: 2026-08-01", "not a comma"),
        ("decision: accept, team: Bees, reason: Late, but fine, date: 2026-08-01", '"but fine" is no key'),
        ("decision: accept, team: Bees, Team: Ants, reason: r, date: 2026-08-01", "`team` is repeated"),
        ("decision: correct, figures: {gflops_224: -1}, reason: r, date: 2026-08-01", "above zero"),
        ("decision: accept, team: Bees, reason: Bob explained it., date: 2026-08-01", 'account "bob"'),
        ("decision: accept, team: Bees, reason: It found Quokkas., date: 2026-08-01", "hidden category"),
    ],
)
def test_faults_in_the_jury_file(tmp_path, upload, rank, jury, entry, words):
    (tmp_path / "teams.csv").write_text(TEAMS)
    upload("1", range(30), "bob")
    jury.write_text(f"- {{{entry}}}")
    with pytest.raises(MumuError, match=words):
        rank(teams=tmp_path / "teams.csv")
