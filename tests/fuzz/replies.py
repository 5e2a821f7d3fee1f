"""A finding is any error in reading a model's reply, a letter that is no option, or a stall."""

import atheris

from tests.fuzz.harness import fuzz

with atheris.instrument_imports(include=["mumu_tracks.benchmarks", "mumu_tracks.models.local"]):
    from mumu_tracks import Reply
    from mumu_tracks.benchmarks.cmmu_blanks import read_blanks, share_right
    from mumu_tracks.benchmarks.cmmu_choices import read_choices
    from mumu_tracks.benchmarks.mmlu_pro import read_reasoned_letter, read_tool_letter
    from mumu_tracks.benchmarks.mmmu_pro import read_letter
    from mumu_tracks.benchmarks.strict import read_strictly
    from mumu_tracks.benchmarks.thinking import without_thinking
    from mumu_tracks.models.local import written_tool_calls

OPTIONS = {"A": "red", "B": "A cat", "C": "3.5", "D": ""}
SEEDS = [
    "<think>maybe A</think> The answer is (C).",
    "**Answer:** \\boxed{\\text{B}} or D, because A is wrong",
    "答案是：A、C\n(1) 3.5 (2) $\\frac{1}{2}$；③ 红色",
    '<tool_call>{"name": "submit_answer", "arguments": {"answer": "C"}}</tool_call>',
]


def check(folder, content):
    text = without_thinking(Reply(content.decode(errors="ignore"))).text
    assert read_letter(text, OPTIONS) in (None, *OPTIONS)
    for read in (read_strictly, read_choices):
        assert set(read(text, OPTIONS, single=len(content) % 2 == 0) or "") <= OPTIONS.keys()
    assert (read_reasoned_letter(text) or "A") in "ABCDEFGHIJ"
    read_tool_letter(Reply(text, written_tool_calls(text)))
    for count in (1, 3):
        assert 0 <= share_right(read_blanks(text, count), ["1/2", "3.5", "红色"][:count]) <= 1


if __name__ == "__main__":
    words = "answer is|Answer: |</think>|\\boxed{|答案|故选|**|\nQuestion:|\\frac{|}{|1e999|/0|Ａ|²|①|(2)"
    fuzz(check, SEEDS, words.split("|"))
