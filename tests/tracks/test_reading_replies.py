import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mumu_tracks import Reply, ToolCall
from mumu_tracks.benchmarks.cmmu_blanks import read_blanks, share_right
from mumu_tracks.benchmarks.cmmu_choices import read_choices
from mumu_tracks.benchmarks.mmlu_pro import read_reasoned_letter, read_tool_letter
from mumu_tracks.benchmarks.mmmu_pro import read_letter
from mumu_tracks.models.local import written_tool_calls

OPTIONS = {"A": "red", "B": "green", "C": "deep blue", "D": "CO2"}


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("Answer: A\nno wait\nAnswer: **C**", "C"),
        ("(A) first. Answer: B or C", "A"),
        ("(D) then (B), not C ", "B"),
        ("either C or A will do", "A"),
        ("xB yA z", "A"),
        ("C.", "C"),
        ("so D.then B.end", "B"),
        ("it is red or rather Deep Blue here", "C"),
        ("it is red", None),
        ("it is red, in five", None),
        ("Answer: E", None),
        ("", None),
    ],
)
def test_mmmu_pro_rules_in_order(reply, letter):
    assert read_letter(reply, OPTIONS) == letter


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("the answer is (C). Question: the answer is (D)", "C"),
        ("Answer: A, so the answer is J", "J"),
        ("Answer: A, Answer: B\nAnswer: C", "B"),
        ("answer:\n D, not E", "D"),
        ("between B and F, K", "F"),
        ("Nothing here", None),
    ],
)
def test_mmlu_pro_rules_in_order(reply, letter):
    assert read_reasoned_letter(reply) == letter


@given(
    st.lists(st.sampled_from(["Answer:", "answer:", " ", "\n", "A", "B", "K", "x"]), max_size=12).map("".join)
)
def test_the_second_mmlu_pro_rule_equals_the_published_pattern(reply):
    published = re.search(r".*[aA]nswer:\s*([A-J])", reply) or re.search(r"(?s).*\b([A-J])\b", reply)
    assert read_reasoned_letter(reply) == (published and published[1])


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        (Reply("I think A", (ToolCall("answer", '{"answer": " (C). "}'),)), "C"),
        (
            Reply(
                "", (ToolCall("search", "{}"), ToolCall("answer", {"letter": "B"}), ToolCall("answer", "D"))
            ),
            "B",
        ),
        (Reply("A", (ToolCall("answer", '{"answer": "A or B"}'),)), None),
        (Reply("", (ToolCall("answer", '{"answer": 3}'),)), None),
        (Reply("", (ToolCall("answer", '{"answ'),)), None),
        (Reply(" **J**。\n"), "J"),
        (Reply(" Answer: H."), "H"),
        (Reply("Answer: E. Volt"), None),
        (Reply("c"), None),
        (Reply("K"), None),
        (Reply("The answer is C"), None),
    ],
)
def test_the_tool_protocol_is_an_exact_match(reply, letter):
    assert read_tool_letter(reply) == letter


def test_a_local_models_written_call_is_found():
    text = 'Hm {"name" oops <tool_call>\n{"name": "answer", "arguments": {"answer": "E"}}\n</tool_call>'
    assert written_tool_calls(text) == (ToolCall("answer", {"answer": "E"}),)


@pytest.mark.parametrize(
    ("reply", "single", "letters"),
    [
        ("答案：BC", False, "BC"),
        ("答案: B、C", False, "BC"),
        ("A C", False, "AC"),
        ("A\nC\nD", False, "ACD"),
        ("分析……\n答案：Ｂ，Ｃ。", False, "BC"),
        ("**答案：** [A, D]", False, "AD"),
        ("答案：A 和 B\nC 不对", False, "AB"),
        ("答案是BD", False, "BD"),
        ("答案：BC，A项错误", False, "BC"),
        ("答案：A、B正确", False, "AB"),
        ("答案：B，A与题意无关", True, "B"),
        ("答案：A，B", True, "AB"),
        ("答案：A。再想想，答案：（Ｃ）", True, "C"),
        ("答案：B\n格式是 答案：[LETTER]", True, "B"),
        ("A 不对，应选 C。", True, "C"),
        ("A. 不对，应选 C", True, "C"),
        ("D. CO2", True, "D"),
        ("选 B，因为有 NO", True, ""),
        ("A" + " " * 80 + "或 C", True, "C"),
        ("答案：E", True, ""),
        ("答案：BE", False, ""),
        ("", True, ""),
    ],
)
def test_cmmu_choices(reply, single, letters):
    assert read_choices(reply, OPTIONS, single=single) == set(letters)


@pytest.mark.parametrize(
    ("reply", "answers", "share"),
    [
        ("……\n答案(1): 10\n答案（2）：２４。", ["10", "24"], 1),
        ("答案(1): 9\n答案(1): [10.0] 答案(2): 25", ["10", "24"], 0.5),
        ("**答案(2):** 24", ["10", "24"], 0.5),
        ("答案(1): 串，7", ["串；6"], 0.5),
        ("答案(1): 串;并;6;7", ["串;6"], 0),
        ("答案(1): 6;串", ["串;6"], 0),
        ("答案：3/2", ["$$\\dfrac{3}{2}$$"], 1),
        ("答案：H₂O", ["$\\mathrm{H_{2}O}$"], 1),
        ("答案：x²", ["$x^{2}$"], 1),
        ("答案：10²", ["102"], 0),
        ("答案：-5", ["5"], 0),
        ("答案：1.5", ["15"], 0),
        ("答案：100", ["10"], 0),
        ("答案：aabb", ["AaBb"], 0),
        ("答案：(1,2)", ["[1,2]"], 0),
        ("线粒体。", ["线粒体"], 1),
        ("答案(1): [ANSWER_1]", ["10"], 0),
        ("", [""], 0),
    ],
)
def test_cmmu_blanks(reply, answers, share):
    assert share_right(read_blanks(reply, len(answers)), answers) == share


@given(st.text(alphabet="答案：:()（）ABCＤE1 ,、;\n*[]\\{}$.", max_size=30))
def test_any_reply_is_read_without_a_crash(reply):
    assert read_choices(reply, OPTIONS, single=False) <= set(OPTIONS)
    assert 0 <= share_right(read_blanks(reply, 2), ["1", "A;B"]) <= 1
