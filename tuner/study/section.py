"""The base class and the value types of the study file's sections."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _plain_names(env: object) -> object:
    if isinstance(env, dict) and any(not name or "=" in name for name in env):
        raise ValueError("write each variable as `NAME: value`, not `NAME=value`")
    return env


Number = Annotated[float, BeforeValidator(_not_boolean)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[Whole, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
Variables = Annotated[dict[str, str], BeforeValidator(_plain_names)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
