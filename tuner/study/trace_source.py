"""The study file's `trace` section. docs/traces.md describes each key."""

from pydantic import model_validator

from tuner.study.section import Count, Section, Text


class TraceSource(Section):
    path: Text
    replicas: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value
