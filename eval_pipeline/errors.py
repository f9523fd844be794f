"""The errors that are reported to users with an exit status, and those of a single draw."""

# Starts the `stop_reason` of a run that reached a spend cap.
SPEND_CAP_MESSAGE = "the next call could pass the spend cap"


class EvalsError(Exception):
    """An error whose message names the cause and the next step. It is shown with no traceback."""

    exit_status = 3


class InvalidInputError(EvalsError):
    """A file, option or setting is invalid."""

    exit_status = 2


class NotFoundError(InvalidInputError):
    """The run, case or other record that was named does not exist."""


class CouldNotMeasure(EvalsError):
    """There is no usable score, or the store that holds it is unavailable."""


class RunStoppedError(CouldNotMeasure):
    """No further call can succeed or fits the spend cap. The stored run can be resumed."""


class UnmeasuredError(Exception):
    """One draw could not be measured. It is neither a pass nor a fail."""


class TransientError(UnmeasuredError):
    """A call failed and may succeed if retried: an outage, a dropped connection, a 502 to 504."""


class ThrottledError(TransientError):
    """A provider or application rate-limited a call. `retry_after_s` is its requested delay."""

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class ApplicationError(Exception):
    """The system's own code crashed or timed out. The draw fails, with the outcome "error"."""
