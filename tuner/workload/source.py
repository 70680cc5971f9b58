"""The requests that a study's `trace` section stands for."""

import dataclasses
import os
from pathlib import Path

from tuner.study.document import PlacedError
from tuner.study.trace_source import TraceSource
from tuner.workload.replicas import one_replica
from tuner.workload.trace import Trace, read_trace


def read_source(source: TraceSource, seed: int) -> Trace:
    if not os.path.isfile(source.path):
        raise PlacedError(("trace", "path"), f"there is no file {source.path}; the path is relative to the study")
    trace = read_trace(Path(source.path))
    if source.replicas == 1:
        return trace
    requests = one_replica(trace.requests, source.replicas, seed)
    note = f"One replica of {source.replicas} gets {len(requests):,} of {len(trace.requests):,} requests."
    return dataclasses.replace(trace, requests=requests, notes=(*trace.notes, note))
