"""The ways in which a benchmark can be asked. Scores of different variants are never merged."""

import re

import msgspec

from mumu_scoring.common.errors import MumuError

SETTINGS = {"standard10": "standard (10 options)", "standard4": "standard (4 options)", "vision": "vision"}
MODES = ("direct", "cot")
PROTOCOLS = ("tool", "cot")


class Variant(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A field left at None takes the track's default. A field of another track is refused."""

    setting: str | None = None
    """MMMU-Pro: "standard (10 options)", "standard (4 options)" or "vision"."""
    mode: str | None = None
    """MMMU-Pro: "direct" or "cot"."""
    shift_check: bool | None = None
    """CMMU: ask each single-choice question under every rotation of its options."""
    protocol: str | None = None
    """MMLU-Pro: "tool" or "cot"."""
    tools: bool | None = None
    """MMLU-Pro's tool protocol: False asks for the bare letter and offers no tool."""
    split: str | None = None
    """MMLU-Pro: "validation" for its 70 questions, in place of "test"."""

    def given(self) -> dict[str, str | bool]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def over(self, defaults: "Variant") -> "Variant":
        """Fill in what is not given."""
        return msgspec.structs.replace(defaults, **self.given())

    def spelled_out(self) -> "Variant":
        """Check the values, and turn short forms such as "standard10" into the benchmark's own names."""
        setting = self.setting and setting_named(self.setting)
        if self.setting and not setting:
            raise MumuError(f'There is no setting "{self.setting}". Choose from: {", ".join(SETTINGS)}.')
        return msgspec.structs.replace(
            self,
            setting=setting or None,
            mode=_one_of(self.mode, MODES, "mode"),
            protocol=_one_of(self.protocol, PROTOCOLS, "protocol"),
        )

    @property
    def label(self) -> str:
        words = (
            self.setting,
            self.mode,
            self.protocol,
            "ShiftCheck" if self.shift_check else None,
            "bare letter" if self.tools is False else None,
            self.split,
        )
        return ", ".join(filter(None, words))


def setting_named(text: str) -> str | None:
    """The MMMU-Pro setting that a word or a file's name spells, such as `standard_10_options`."""
    found = re.findall(r"(?<![a-z])(standard[\W_]*(?:10|4)(?!\d)|vision(?![a-z]))", text.lower())
    return SETTINGS[re.sub(r"[\W_]", "", found[-1])] if found else None


def _one_of(value: str | None, choices: tuple[str, ...], what: str) -> str | None:
    if value is not None and value.lower() not in choices:
        raise MumuError(f'There is no {what} "{value}". Choose from: {", ".join(choices)}.')
    return value and value.lower()
