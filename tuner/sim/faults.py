"""Which of the configured faults strike this server, and when."""

from collections.abc import Iterable, Mapping
from typing import Any

from tuner.sim.settings import Fault, FaultKind


class Faults:
    def __init__(self, faults: Iterable[Fault], speculative_config: Mapping[str, Any] | None) -> None:
        config = speculative_config or {}
        self._faults = [f for f in faults if all(config.get(key) == value for key, value in f.when.items())]
        self._requests = 0

    def __contains__(self, kind: FaultKind) -> bool:
        """Whether a fault of the whole server has set in."""
        return any(fault.kind == kind and self._requests >= fault.after for fault in self._faults)

    def next_request(self) -> set[FaultKind]:
        """Count one more request and name the faults that strike it."""
        self._requests += 1
        return {
            fault.kind
            for fault in self._faults
            if self._requests > fault.after and (self._requests - fault.after) % fault.every == 0
        }
