"""A whole study as JSON, so that the client can show it as it shows a local one. Not part of the public API."""

from typing import Any

import msgspec

from tuner.study.results import Study
from tuner.study.schema import StudySpec


def as_record(study: Study) -> Any:
    return msgspec.to_builtins(study, enc_hook=lambda spec: spec.model_dump(mode="json", exclude_defaults=True))


def from_record(record: Any) -> Study:
    return msgspec.convert(record, Study, dec_hook=lambda _kind, spec: StudySpec.model_validate(spec))
