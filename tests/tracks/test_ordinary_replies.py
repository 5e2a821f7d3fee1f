"""Thinking, the strict extraction, lm-evaluation-harness's logs and the validation split."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mumu_scoring.common.errors import MumuError
from mumu_tracks import SAMPLES, MmluProEnvironment, Reply, Variant, run_track, score_all, score_answers
from mumu_tracks.benchmarks.strict import read_strictly
from tests.tracks.helpers import ScriptedModel, mmlu_rows, sample_rows, write_lines

ANIMALS = ("cat", "fox", "dog", "hen", "cow", "pig", "rat", "bee", "yak", "ram")
OPTIONS = {letter: f"A {animal}" for letter, animal in zip("ABCDEFGHIJ", ANIMALS, strict=True)}


@pytest.mark.parametrize(
    ("case", "extraction", "mmlu", "mmmu", "differing"),
    [
        ("qa-think", "official", ["C", "C"], ["C"], 0),
        ("qa-think", "strict", ["C", "C"], ["C"], 0),
        ("qa-article-a", "official", ["A", "I"], ["A", "I"], 4),
        ("qa-article-a", "strict", ["C", None], ["C", None], 4),
        ("qa-bold-boxed", "strict", ["C"], ["C"] * 4, 5),
    ],
)
def test_ordinary_files(shared_data, case, extraction, mmlu, mmmu, differing):
    folder = shared_data / "ordinary_files" / case
    results = {track: score_all(track, folder, extraction=extraction) for track in ("mmlu-pro", "mmmu-pro")}
    read = [[mark.prediction for result in found for mark in result.marks] for found in results.values()]
    assert read == [mmlu, mmmu]
    assert sum(result.read_differently for found in results.values() for result in found) == differing


def test_the_command_reads_lm_evals_samples_and_names_its_rule(qa, shared_data):
    folder = shared_data / "ordinary_files/qa-lm-eval-samples"
    result = json.loads(qa("score", "mmlu-pro", folder, "--json").out)
    assert (result["correct"], result["total"], result["extraction"]) == (1, 1, "official")
    assert "Extraction: strict" in qa("score", "mmlu-pro", folder, "--extraction", "strict").out


@pytest.mark.parametrize("extraction", ["official", "strict"])
@pytest.mark.parametrize(
    ("case", "track", "expected"),
    [
        ("qa-gemma4-thought", "mmlu-pro", [("D", False), (None, True)]),
        ("qa-gpt-oss-cut-off", "mmlu-pro", [("D", False), (None, True)]),
        ("qa-gpt-oss-end-mark", "mmmu-pro", [("D", False)]),
    ],
)
def test_the_special_tokens_of_reasoning_models(shared_data, case, track, expected, extraction):
    result = score_answers(track, shared_data / "ordinary_files" / case, extraction=extraction)
    assert [(mark.prediction, mark.truncated) for mark in result.marks] == expected


def test_lm_evals_files_of_subjects_are_one_run():
    for row, subject in zip(mmlu_rows(2), ("law", "computer science"), strict=True):
        sample = {"doc_id": 0, "doc": row | {"category": subject}, "resps": [["The answer is (B)."]]}
        path = Path(
            f"logs/org__model/samples_mmlu_pro_{subject.replace(' ', '_')}_2026-01-01T00-00-00.0.jsonl"
        )
        write_lines(path, [sample | {"filter": name} for name in ("strict", "flexible")])
    result = score_answers("mmlu-pro", "logs")
    assert (result.correct, result.total, result.context.model.name) == (1, 2, "org__model")
    write_lines(path, [sample | {"resps": [[["-1.5", "False"]], [["-0.5", "True"]]]}])
    with pytest.raises(MumuError, match="log-likelihoods"):
        score_answers("mmlu-pro", path)


@pytest.mark.parametrize(
    ("text", "letter", "cut_off"),
    [
        ("<think>Maybe the answer is (J). No.</think> The answer is (B).", "B", False),
        ("Maybe the answer is (J). No.\n</think>\n\nThe answer is (B).", "B", False),
        ("[THINK]The answer is (J)?[/THINK]The answer is (B).", "B", False),
        ("<thought>The answer is (J)?</thought>The answer is (B).", "B", False),
        ("analysisThe answer is (J)?assistantfinalThe answer is (B).", "B", False),
        ("<|channel|>analysis<|message|>The answer is (J), or", None, True),
        ("<|START_THINKING|>(J)?<|END_THINKING|><|START_RESPONSE|>B<|END_RESPONSE|>", "B", False),
        ("analysis shows that the answer is (B).", "B", False),
        ("Analysis:The answer is (B).", "B", False),
        ("<Thinking>The answer is (J).</Thinking>", None, False),
        ("<think>The answer is (B), or", None, True),
        ("<think>Hm.</think><think>The answer is (B), or", None, True),
    ],
)
def test_only_what_follows_the_thinking_is_read(text, letter, cut_off):
    [mark] = score_answers(
        "mmlu-pro", write_lines(Path("a.jsonl"), [mmlu_rows(1)[0] | {"response": text}])
    ).marks
    assert (mark.prediction, mark.truncated) == (letter, cut_off)


@pytest.mark.parametrize(("closed", "flagged", "cut_off"), [(1, True, 1), (1, False, 0), (10, False, 1)])
def test_thinking_that_the_prompt_opened_and_that_never_ends(closed, flagged, cut_off):
    last, *rows = mmlu_rows(closed + 1)
    rows = [row | {"response": "Hm.</think>The answer is (B)."} for row in rows]
    rows.append(last | {"response": "The answer is (A), or", "truncated": flagged})
    result = score_answers("mmlu-pro", write_lines(Path("a.jsonl"), rows))
    assert result.unparsed == result.truncated == cut_off


@pytest.mark.parametrize("extraction", ["official", "strict"])
def test_thinking_in_cmmu_and_the_environment(extraction):
    rows = sample_rows("cmmu/val")
    for row in rows:
        blanks = "\n".join(f"答案({n}): {text}" for n, text in enumerate(row["answer"], start=1))
        right = blanks if row["type"] == "fill-in-the-blank" else "、".join(row["answer"])
        row["response"] = f"<think>答案：D\n答案(9): x</think>\n{right}"
    assert score_answers("cmmu", write_lines(Path("a.jsonl"), rows), extraction=extraction).accuracy == 1
    environment = MmluProEnvironment(write_lines(Path("test.jsonl"), mmlu_rows(1)))
    assert environment.reward(next(iter(environment)), Reply("<think>B</think>A")) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "c",
        "(C)",
        "C) A dog",
        "A dog.",
        "Answer: A dog",
        "**Answer:** C. A dog",
        "**C. A dog** barks. A fox does not.",
        "### Final Answer\n\nC",
        r"\[ \boxed{\text{Answer: (C)}} \]",
        r"$\boxed{\textbf{(C)}\ \text{A dog}}$",
        "<answer>C</answer>",
        "I think the answer is C because a dog barks.",
        "The answer is (B). No, wait. The correct answer is option C.",
        "The answer is (C).\n\nQuestion:\nWhich mews? The answer is (A).",
        "Answer: C\nI hope that this answer is helpful.",
        "A. A cat mews.\nB. A fox yelps.\nSo option C is correct.",
        "C\n\nA dog is what barks.",
        "I choose C.",
        "I'd go with [[C]].",
        "I think it's C.",
        "c) a dog",
        "Answer: (C) B, A, D",
        "That leaves:\nC. A dog\nOthers do not bark.",
        "C - A dog",
        "Answer: **A dog** (C)",
        "The answer to the question must be <b>C</b>.<|im_end|>",
        "The answer is most likely C.",
        "Therefore, 'Answer: C'",
        "答案：Ｃ，A项错误",
    ],
)
def test_strict_reads_a_clear_choice(reply):
    assert read_strictly(reply, OPTIONS) == "C"


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot answer this.",
        "I'm not sure.",
        "A good question.",
        "Answer: I do not know",
        "Answer: I'm sorry",
        "The answer is A Greek letter.",
        "The answer is a dog-like thing.",
        "The answer is A or B.",
        "The answer is not (A).",
        "Answer: K",
        "**I** cannot tell.",
        "Answer: I, for one, do not know",
        "A: Let's think step by step.",
        "The answer is E = mc^2",
        "Answer: Both",
        "A\nC",
        "**A** mews and **B** yelps.",
        "(A) is wrong.",
    ],
)
def test_strict_never_guesses(reply):
    assert read_strictly(reply, OPTIONS) is None


@pytest.mark.parametrize("reply", ["Answer: {}", "The answer is {} because it fits.", "{}", "答案是{}选项"])
def test_strict_still_reads_a_and_i(reply):
    assert [read_strictly(reply.format(letter), OPTIONS) for letter in "AI"] == ["A", "I"]


@pytest.mark.parametrize(
    "reply", ["答案：A、C", "答案：CA", "A C", "A\nC", "**答案：** A和C，B项错误", "A and C"]
)
def test_strict_reads_several_choices(reply):
    assert read_strictly(reply, OPTIONS, single=False) == "AC"


@given(st.lists(st.sampled_from([*"AIKc ()*.,\n：", "Answer:", r"\boxed{", "答案", " or ", "A dog"])))
def test_strict_gives_one_option_or_none(pieces):
    assert read_strictly("".join(pieces), OPTIONS) in (*OPTIONS, None)


@pytest.mark.parametrize("protocol", ["tool", "cot"])
def test_the_validation_split_by_name(qa, protocol):
    model, rows = ScriptedModel("B"), sample_rows("mmlu-pro/validation")
    variant = Variant(split="validation", protocol=protocol)
    result = run_track("mmlu-pro", model, data=SAMPLES, variant=variant, out="run")
    assert [mark.id for mark in result.marks] == [str(row["question_id"]) for row in rows]
    assert result.title == f"MMLU-Pro ({protocol}, validation)" and not result.partial
    assert all(p.text.count(row["question"]) == 1 for p, row in zip(model.prompts, rows, strict=True))
    assert any("other four" in note for note in result.notes) == (protocol == "cot")
    assert json.loads(qa("score", "mmlu-pro", "run", "--samples", "--json").out)["total"] == len(rows)
    assert "Choose from: val" in qa("score", "cmmu", "run", "--split", "test", status=2).err
