"""One recorded request with its answer, and a day's sample of them."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date, datetime

from eval_pipeline.answer import Answer, Json, Passage, ToolCall
from eval_pipeline.suite.case import DEFAULT_SEGMENT, Case


@dataclass(frozen=True, slots=True)
class TrafficRecord:
    """One request and the answer that the application gave. A sample holds only masked ones."""

    # 16 hex digits of a hash, equal on every reading. A sample is the records with the lowest ids.
    id: str
    # In UTC.
    timestamp: datetime
    # Chat messages (`role` and text `content`), up to and including the user's last message.
    conversation: list[Json]
    output: str
    # The calls that were made after the user's last message.
    tool_calls: list[ToolCall] = field(default_factory=list)
    # None means that the source records no retrieval.
    retrieved: list[Passage] | None = None
    segment: str | None = None
    model: str | None = None
    # Where it was read, such as "requests.csv:12" or "traces.jsonl:3, trace 4bf9...".
    origin: str = ""
    # If False, an empty `tool_calls` does not mean that no tool was called.
    are_tool_calls_recorded: bool = True

    @property
    def input(self) -> str | list[Json]:
        """The request as a case's input, without the application's own system prompt."""
        messages = [m for m in self.conversation if m["role"] not in ("system", "developer")]
        if len(messages) == 1 and messages[0]["role"] == "user":
            return str(messages[0]["content"])
        return messages or self.conversation

    def to_case(self) -> Case:
        """Return the request as a case with no label."""
        return Case(id=self.id, input=self.input, segment=self.segment or DEFAULT_SEGMENT)

    def to_answer(self) -> Answer:
        """Return the recorded answer, in the form that checks and the judge take."""
        return Answer(self.output, list(self.tool_calls), self.retrieved, model=self.model)


@dataclass(frozen=True, slots=True)
class MalformedRecord:
    """A line or row that could not be read. `problem` quotes none of its text."""

    location: str
    problem: str


@dataclass(slots=True)
class DaySample:
    """The counts of one UTC day, and its sampled records in ascending order of id."""

    date: date
    records: list[TrafficRecord] = field(default_factory=list)
    # Distinct records, including those with no content.
    total_count: int = 0
    # Further copies of a record. They are in no other count.
    repeated_count: int = 0
    # Records with no recorded input or output. They are never sampled.
    no_content_count: int = 0
    # A malformed line has no readable date, so it counts for the day of the record before it.
    malformed_count: int = 0
    # The first 20 of them.
    malformed: list[MalformedRecord] = field(default_factory=list)
    # Records with content, by the source's segment. Those without one are left out.
    segment_counts: Counter[str] = field(default_factory=Counter)
    # Distinct records by model id.
    model_counts: Counter[str] = field(default_factory=Counter)
