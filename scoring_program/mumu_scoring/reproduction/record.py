"""What `mumu_ingestion` records of a rerun, as typed values. A team's code could have altered any of it."""

from typing import Annotated, Any

import msgspec

RERUN_FORMAT = 2
RECORD_FILE = "rerun.json"
ANSWERS_FILE = "answers.jsonl"

MILLION, BILLION = 1e6, 1e9
VALUE_BYTES = 4

Amount = Annotated[int, msgspec.Meta(ge=0, le=10**18)]
Figure = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Text = Annotated[str, msgspec.Meta(max_length=10_000)]
_FEW = msgspec.Meta(max_length=1000)


class Failure(msgspec.Struct, frozen=True):
    kind: Text
    message: Text
    where: Text = ""


class Attempt(msgspec.Struct, frozen=True):
    """One call of predict(), with its answer or its failure."""

    answer: Any = None
    error: Failure | None = None
    image_id: str = ""
    attempts: Amount = 1


class Isolation(msgspec.Struct, frozen=True):
    kind: Text
    description: Text


class OnePass(msgspec.Struct, frozen=True):
    """forward_224(), and its shares of what predict() runs."""

    macs: Amount
    parameter_share: Figure
    compute_share: Figure
    pixel_share: Figure


class Encoder(msgspec.Struct, frozen=True):
    first_layer: Text
    parameters: Amount


class Component(msgspec.Struct, frozen=True):
    name: Text
    parameters: Amount
    in_predict: Amount
    in_one_pass: Amount


class Model(msgspec.Struct, frozen=True):
    parameters: Amount
    certain_parameters: Amount
    """Without tensors that are no `Parameter`, and with copies of one matrix counted once."""
    state_size: Amount
    predict_macs: Amount
    predict_pixels: Amount
    estimated_macs_224: Amount
    uncounted: Annotated[list[Text], _FEW]
    one_pass: OnePass | None
    one_pass_error: Text | None
    encoders: Annotated[list[Encoder], _FEW]
    shared_parameters: Amount
    components: Annotated[list[Component], _FEW]
    # Version 1 has none of the following.
    state_bytes: Amount = 0
    """The most that the files of this model could take."""
    held_bytes: Amount = 0
    """Arrays, buffers and tensors that stay in memory, and are no parameters."""
    opened_bytes: Amount = 0
    """Files outside the package that a predict() call opens."""
    call_bytes: Amount = 0
    """The most that Python and NumPy allocate during a predict() call."""
    image_pixels: Amount = 0

    @property
    def whole_pass_macs(self) -> float:
        """An estimate from predict(), or from the part that forward_224() runs, whichever is higher."""
        one_pass = self.one_pass
        share = one_pass.compute_share * one_pass.pixel_share if one_pass else 0
        return max(self.estimated_macs_224, one_pass.macs / share if one_pass and share > 1e-6 else 0)


class Usage(msgspec.Struct, frozen=True):
    resident_bytes: Amount
    cuda_bytes: Amount
    own_cpu_s: Figure
    other_cpu_s: Figure


class Stored(msgspec.Struct, frozen=True):
    parameters: Amount | None
    bytes: Amount
    at_least: Amount
    in_headers: Amount = 0
    opaque_bytes: Amount = 0
    largest_opaque: Annotated[list[Text], _FEW] = []


class Measurements(msgspec.Struct, frozen=True):
    device: Text
    peak_memory_gb: Figure | None
    latency_median_s: Figure | None
    latency_p95_s: Figure | None
    usage: Usage
    other_runtimes: Annotated[list[Text], _FEW]
    model: Model | None
    stored: Stored

    @property
    def unaccounted_bytes(self) -> int:
        """What the package's files hold beside the measured model."""
        if self.model is None or not self.model.state_size:
            return 0
        outside_headers = max(0, self.model.state_size - self.stored.in_headers) * VALUE_BYTES
        return max(0, self.stored.opaque_bytes - min(self.model.state_bytes, outside_headers))

    @property
    def counts_all_operators(self) -> bool:
        return self.model is not None and not self.model.uncounted and not self.other_runtimes


class RerunRecord(msgspec.Struct, frozen=True):
    format_version: int
    image_ids: list[str]
    seed: Amount
    isolation: Isolation
    python: Text
    predictor: Text | None
    image_timeout_s: Figure
    halt: Failure | None
    measurements: Measurements
    probes: Annotated[dict[str, dict[str, Attempt]], _FEW]
    probe_error: Failure | None
    output_bytes: Amount
    left_behind: list[Text]
    evasive_code: list[Text]
    not_installed: list[Text] = []
