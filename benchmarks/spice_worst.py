"""A search for the legal captions that cost SPICE the most, against 30 plain words in the same JVM."""

import argparse
import json
import random
import statistics
import subprocess

import psutil

from benchmarks.measure import print_table
from mumu_scoring.captions import ptb, spice
from mumu_scoring.captions.watch import Watch
from mumu_scoring.text_rules import caption_tokens

PLAIN = (
    "a young man in a red shirt rides his old bike down the busy street while two small dogs run behind him "
    "and a woman waves from her open door"
)
# The dearest that the search has found.
DEAREST = (
    "*behind *street *the *and $out qux+ *dogs *her *busy *young *the *her *and *dogs *busy *woman *him "
    "that/that hit's close's open's cut's as's (put) hit's down's back's that's off's"
)
# Words that the grammar knows under many tags, words that it does not know, and words that make many tuples.
WORDS = [
    text.split()
    for text in (
        PLAIN,
        "that like back down set cut put close open well left hit 's as up out off",
        "zorp blicks fepped glorping snarfly qux vlim Drax 7 1x",
        "dogs and cats and men and hold eat it its they which of with",
    )
]
FORMS = (
    "{}",
    "[{}]%",
    "({})",
    "{}'s",
    "{}%",
    "${}",
    "{}&{}",
    "{}_{}",
    "{}/{}",
    "<{} {}>",
    "{}+",
    "{}-{}",
    "*{}",
    "{}n't",
)
Genes = list[tuple[str, str]]


def caption_of(genes: Genes) -> str:
    """The longest legal beginning."""
    parts = [form.format(word, word) if "&" not in form else f"{word}&{word}".upper() for word, form in genes]
    while len(caption := " ".join(parts)) > 300 or len(caption_tokens(caption)) > 30:
        parts.pop()
    return caption


class Parser:
    def __init__(self, *, bounded: bool) -> None:
        self.bounded, self.watch = bounded, Watch()
        pipe = subprocess.PIPE
        command = spice.driver_command(self.watch, texts=10_000)
        self.java = psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)

    def seconds(self, captions: list[str], repeats: int = 1) -> list[float]:
        """The CPU time of parsing and scoring each."""
        texts = ptb.tokenize(captions, self.watch)
        texts = spice.within_limit(texts, captions)[0] if self.bounded else texts
        return [self._seconds(text, repeats) for text in texts]

    def _seconds(self, text: str, repeats: int) -> float:
        before = sum(self.java.cpu_times()[:2])
        for _ in range(repeats):
            print(json.dumps([text, [[["dog"], ["dog", "run"]]]]), file=self.java.stdin, flush=True)
            assert self.java.stdout.readline().startswith("= ")
        return (sum(self.java.cpu_times()[:2]) - before) / repeats


def search(parser: Parser, generations: int, generator: random.Random) -> list[str]:
    """Starts from every form of every kind of word, then mutates and crosses the dearest."""
    fresh = [[(generator.choice(words), form) for _ in range(30)] for words in WORDS for form in FORMS]
    ranked: list[tuple[float, Genes]] = []
    for _ in range(generations):
        costs = parser.seconds(list(map(caption_of, fresh)))
        ranked = sorted([*ranked, *zip(costs, fresh, strict=True)], reverse=True)[:10]
        fresh = []
        for _ in range(40):
            (_, first), (_, second), cut = *generator.sample(ranked, 2), generator.randrange(30)
            genes = first[:cut] + second[cut:]
            for place in generator.sample(range(30), 4):
                genes[place] = generator.choice(generator.choice(WORDS)), generator.choice(FORMS)
            fresh.append(genes)
    return [caption_of(genes) for _, genes in ranked]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--generations", type=int, default=10)
    arguments = options.parse_args()
    parser = Parser(bounded=True)
    brackets = caption_of([(word, "[{}]%") for word in PLAIN.split()])
    parser.seconds([PLAIN, brackets], 30)  # Lets the JVM compile.
    dearest = [brackets, *search(parser, arguments.generations, random.Random(0))[:6]]
    # In turns, so that a change in the machine's speed falls on all alike.
    rounds = [parser.seconds([PLAIN, *dearest], 3) for _ in range(6)]
    costs = list(map(statistics.median, zip(*rounds, strict=True)))
    parser.bounded = False
    rows = zip(
        [PLAIN, *dearest, f"Read whole: {brackets}"], [*costs, *parser.seconds([brackets])], strict=True
    )
    parser.java.stdin.close()
    print_table(("Caption", "CPU s", "Times plain"), [(text, cost, cost / costs[0]) for text, cost in rows])
    print("Target: at most twice the 30 plain words.")


if __name__ == "__main__":
    main()
