"""What each track asks, word for word, and how it counts."""

import re
from pathlib import Path

import pytest
from scipy.stats import binomtest

from mumu_scoring.common.errors import MumuError
from mumu_tracks import SAMPLES, MmluProEnvironment, Reply, ToolCall, Variant, run_track, score_answers
from mumu_tracks.grading.results import wilson_interval
from tests.tracks.helpers import ScriptedModel, completion, read_lines, sample_rows, write_lines

FORMAT = (
    "The last line of your response should be of the following format: 'Answer: $LETTER' (without quotes) "
    "where LETTER is one of options."
)
DIRECT = "Answer with the option letter from the given choices directly."
THINK = "Think step by step before answering."


def prompts(track, subject, **variant):
    model = ScriptedModel("A")
    run_track(track, model, data=SAMPLES, subsets=[subject], variant=Variant(**variant))
    return model.prompts


@pytest.mark.parametrize(
    ("setting", "mode", "ending"),
    [
        ("standard4", "direct", f"?\nA. 5\nB. 7\nC. 6\nD. 12\n{DIRECT}"),
        (
            "standard (10 options)",
            "cot",
            f"J. 10\nAnswer the preceding multiple choice question. {FORMAT} {THINK}",
        ),
        ("vision", "direct", f"{DIRECT} {FORMAT}"),
        (
            "vision",
            "cot",
            f"Write out the multiple-choice question in the image and then solve it. {FORMAT} {THINK}",
        ),
    ],
)
def test_mmmu_pro_instructions(setting, mode, ending):
    (prompt,) = prompts("mmmu-pro", "math", setting=setting, mode=mode)
    assert prompt.text == ending if setting == "vision" else prompt.text.endswith(ending)
    assert sum(not isinstance(part, str) for part in prompt.parts) == 1


def test_images_go_where_their_tokens_stand():
    (prompt,) = prompts("mmmu-pro", "Design", setting="standard4")
    shown = "".join(part if isinstance(part, str) else f"[{Path(part.cell).stem}]" for part in prompt.parts)
    assert shown.startswith(
        "Look at [red_circle] and [blue_square]. Which figure has the colour of [red_circle] but another "
        "shape?\nA. [blue_square]\nB. [red_triangle]\n"
    )


def test_mmmu_pro_files_suit_its_evaluator(tmp_path):
    result = run_track("mmmu-pro", ScriptedModel("G", "org/tiny"), data=SAMPLES, out=tmp_path / "run")
    assert Path(result.source).name == "tiny_standard (10 options)_direct.jsonl"
    rows = sample_rows("mmmu-pro/standard10")
    expected = [
        {k: v for k, v in row.items() if not k.startswith("image")} | {"response": "G"} for row in rows
    ]
    assert (
        read_lines(result.source)
        == read_lines(tmp_path / "run/output/tiny_standard_direct.jsonl")
        == expected
    )
    assert (result.correct, result.total, result.chance) == (1, 4, pytest.approx(0.1))
    assert score_answers("mmmu-pro", tmp_path / "run") == result
    copy = score_answers("mmmu-pro", tmp_path / "run/output")
    assert copy.context.variant == result.context.variant


def test_cmmu_prompts():
    assert prompts("cmmu", "history")[0].text == (
        "回答下面的单项选择题，请选出其中的正确答案。你的回答的最后一行应该是这样的格式："
        '"答案：[LETTER]"（不带引号），其中 [LETTER] 是 A,B,C 中的一个。请在回答前进行一步步思考。\n\n'
        "问题：如图是三个朝代建立的年份。建立于图中第一个年份的朝代是（　　）\n"
        "选项：\nA) 唐朝\nB) 北宋\nC) 明朝\n"
    )
    assert "[LETTERS] 是 A,B,C,D 中的一个或多个。" in prompts("cmmu", "politics")[0].text
    assert "标出。问题 (1): 斜边x的长是______。\n问题 (2): 三角形" in prompts("cmmu", "math")[0].text


def knows_cmmu(prompt):
    if found := re.search(r"([A-D])\) (草|7月|唐朝)\n", prompt.text):
        return f"答案：{found[1]}"
    return "答案(1): 10\n答案(2): 25" if "填空" in prompt.text else "答案：C、A"


def test_cmmu_breakdowns():
    result = run_track("cmmu", ScriptedModel(knows_cmmu), data=SAMPLES)
    assert (result.correct, result.total, result.blanks_graded_by) == (4.5, 7, "match")
    correct = {
        group: {name: t.correct for name, t in tallies.items()}
        for group, tallies in result.breakdowns.items()
    }
    assert len(correct.pop("subject")) == 7
    assert correct == {
        "type": {"multiple-choice": 3, "multiple-response": 1, "fill-in-the-blank": 0.5},
        "grade": {"middle": 4.5, "high": 0},
        "difficulty": {"normal": 4.5, "hard": 0},
    }
    assert result.chance == pytest.approx((1 / 4 + 1 / 4 + 1 / 3 + 2 / 15) / 7)


def test_shift_check_needs_every_rotation_right():
    knowing, stubborn = ScriptedModel(knows_cmmu, "knowing"), ScriptedModel("答案：A", "stubborn")
    results = [
        run_track("cmmu", m, data=SAMPLES, variant=Variant(shift_check=True)) for m in (knowing, stubborn)
    ]
    assert [result.breakdowns["type"]["multiple-choice"].correct for result in results] == [3, 0]
    assert (len(knowing.prompts), results[0].total) == (4 + 4 + 3 + 4, 7)
    assert knowing.prompts[1].text.endswith("A) 兔和狐\nB) 兔\nC) 草\nD) 狐\n")
    assert results[0].breakdowns["subject"]["history"].chance == pytest.approx(1 / 27)

    lacking = write_lines(Path("lacking.jsonl"), read_lines(results[0].source)[1:])
    result = score_answers("cmmu", lacking, data=SAMPLES)
    assert (result.total, result.partial, result.context.variant.shift_check) == (6, True, True)


def test_the_original_cmmu_format_is_graded_against_data():
    replies = {
        "history-0": "A",
        "history-1": "B. 唐朝",
        "history-2": "C",
        "chemistry": "A C",
        "math-0": "9",
        "math-1": "24",
    }
    rows = [{"question_id": f"mumu-sample_{name}", "answer": reply} for name, reply in replies.items()]
    result = score_answers("cmmu", write_lines(Path("results.json"), rows), data=SAMPLES)
    assert {mark.id[12:]: mark.score for mark in result.marks} == {"history": 1, "chemistry": 1, "math": 0.5}


def test_a_judge_grades_only_blanks_and_is_asked_once(qa, serve):
    run = run_track("cmmu", ScriptedModel(knows_cmmu), data=SAMPLES)
    verdicts = iter(["no idea", '{"correct": 0.25}', '```json\n{"analysis": "\\pi", "correct": 0.25}```'])
    server = serve(lambda text, tries: completion(next(verdicts)))
    command = ("score", "cmmu", run.source, "--judge-model", "wise", "--judge-api-url", server.url)
    assert "failed on 1 of 2" in qa(*command, status=2).err
    for _ in range(2):
        assert re.search(r"(?s)graded by: judge wise.*fill-in-the-blank +25.00%", qa(*command).out)
    assert len(server.requests) == 3


def test_five_shot_prompt():
    prompt = prompts("mmlu-pro", "math", protocol="cot")[2]
    assert prompt.text.startswith(
        "The following are multiple choice questions (with answers) about math. Think step by step and then "
        'finish your answer with "the answer is (X)" where X is the correct letter choice.\n\n\n\n'
        "Question:\nWhat is 7 + 8?\nOptions:\nA. 14\nB. 15\nC. 16\nD. 17\n"
        "Answer: Let's think step by step. 7 + 8 = 15. The answer is (B).\n\nQuestion:\n"
    )
    assert prompt.text.endswith("C. Seven\nD. Eight\nAnswer: Let's think step by step.")
    assert (prompt.text.count("Question:"), prompt.tools, prompt.stop) == (6, (), ("Question:",))
    assert "N/A" not in prompt.text


def test_five_shots_are_never_silently_fewer():
    data = write_lines(Path("data/test.jsonl"), sample_rows("mmlu-pro/test"))
    write_lines(Path("data/validation.jsonl"), sample_rows("mmlu-pro/validation")[1:])
    with pytest.raises(MumuError, match='5 validation rows about "math", and the data has 4'):
        run_track("mmlu-pro", ScriptedModel("A"), data=data, variant=Variant(protocol="cot"))


def test_a_renamed_file_keeps_its_protocol():
    result = run_track("mmlu-pro", ScriptedModel("the answer is (C)"), data=SAMPLES)
    renamed = Path(result.source).rename("answers.jsonl")
    assert score_answers("mmlu-pro", renamed).unparsed == result.unparsed == 6
    with pytest.raises(MumuError, match='has the protocol "tool", not "cot"'):
        score_answers("mmlu-pro", renamed, variant=Variant(protocol="cot"))


def test_environment():
    environment = MmluProEnvironment(SAMPLES)
    task = next(iter(environment))
    assert (len(environment), task.category, task.tools[0]["function"]["name"]) == (6, "math", "answer")
    assert "12 times 12" in task.prompt
    answers = (" C. ", Reply(tool_calls=(ToolCall("answer", '{"answer": "C"}'),)), "D", "C D", "Answer: C")
    assert [environment.reward(task, answer) for answer in answers] == [1.0, 1.0, 0.0, 0.0, 0.0]


@pytest.mark.parametrize(("correct", "total"), [(0, 5), (5, 5), (1, 3), (952, 1730)])
def test_the_interval_equals_scipys(correct, total):
    expected = binomtest(correct, total).proportion_ci(method="wilson")
    assert wilson_interval(correct, total) == pytest.approx(tuple(expected))
