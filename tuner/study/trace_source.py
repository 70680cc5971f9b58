"""The study file's `trace` section. docs/traces.md describes each key."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from tuner.errors import suggest
from tuner.study.section import Count, Number, Positive, Section, Text

Format = Literal[
    "native",
    "openai",
    "openai_batch",
    "vllm_log",
    "litellm",
    "langfuse",
    "otel",
    "sharegpt",
    "mt_bench",
    "aiperf",
    "azure",
    "burstgpt",
    "mooncake",
    "bailian",
    "table",
]
TimeUnit = Literal["s", "ms", "us", "ns", "days"]
DateOrder = Literal["dmy", "mdy", "ymd"]

COLUMN_FIELDS = (
    "time",
    "end_time",
    "duration_s",
    "duration_ms",
    "prompt",
    "system",
    "messages",
    "body",
    "answer",
    "prompt_tokens",
    "output_tokens",
    "max_tokens",
    "temperature",
    "top_p",
    "session",
    "model",
    "status",
    "tags",
)
_FLAGS = {"columns": "column", "only_tags": "only-tag", "busiest_s": "busiest"}


class TraceSource(Section):
    path: Text
    prompts: Text | None = Field(
        default=None, description="Real prompts for a trace that has only lengths and arrivals."
    )
    format: Format | None = Field(default=None, description="Default: detected from the content.")
    columns: dict[str, Text] = Field(default={}, description="A table's column for each field.")
    time_unit: TimeUnit | None = Field(default=None, description="Where times are numbers.")
    date_order: DateOrder | None = Field(default=None, description="For dates like 01/02/26.")
    only_model: Text | None = Field(default=None, description="Keep the requests for this model.")
    only_tags: dict[str, str] = Field(default={}, description="Keep the requests with all of these tags.")
    start: Number | Text | None = Field(default=None, description="Seconds after the first arrival, or a date.")
    end: Number | Text | None = Field(default=None, description="Like `start`. Arrivals before it are kept.")
    busiest_s: Positive | None = Field(default=None, description="Keep the busiest window of this many seconds.")
    replicas: Count = 1
    sample: Count | None = Field(default=None, description="Keep this many, with the same mix of lengths and tags.")

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value

    @field_validator("format", "time_unit", "date_order", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @field_validator("columns")
    @classmethod
    def _known_fields(cls, columns: dict[str, str]) -> dict[str, str]:
        for field in columns:
            if field not in COLUMN_FIELDS and not (field.startswith("tags.") and field != "tags."):
                raise ValueError(f"unknown field `{field}`; {suggest(field, [*COLUMN_FIELDS, 'tags.NAME'])}")
        return columns

    @field_validator("start", "end", mode="before")
    @classmethod
    def _seconds_or_date(cls, value: object) -> object:
        if value is None:
            return None
        try:
            seconds = float(str(value))
        except ValueError:
            if isinstance(value, str) and value:
                return value
        else:
            if 0 <= seconds < float("inf"):
                return seconds
        raise ValueError("give seconds from the first arrival, or a date like 2026-03-01T12:00:00Z")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if isinstance(self.end, float) and not isinstance(self.start, str) and self.end <= (self.start or 0):
            raise ValueError("`end` is not after `start`; both count from the first arrival")
        return self


def flag(key: str) -> str:
    return f"--{_FLAGS.get(key, key.replace('_', '-'))}"


def setting(key: str) -> str:
    """A key as messages name it, since it may be given in a study or on the command line."""
    return f"`trace.{key}` ({flag(key)})"
