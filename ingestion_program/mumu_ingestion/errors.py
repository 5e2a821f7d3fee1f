"""Errors whose message is meant for the user."""


class RunError(Exception):
    """A package could not be run or measured. The message names the cause and the way out."""


class PredictorError(RunError):
    """A request to the predictor's process came to nothing.

    `kind` is `exception`, `died`, `killed` (by the system), `timeout`, `memory`, `oversized` or `deadline`.
    """

    def __init__(self, kind: str, message: str, where: str = "") -> None:
        super().__init__(f"{message}\n{where}".rstrip())
        self.kind = kind
        self.message = message
        self.where = where

    def as_record(self) -> dict[str, str]:
        return {"kind": self.kind, "message": self.message, "where": self.where}
