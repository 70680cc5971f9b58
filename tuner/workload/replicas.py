"""Scale a fleet's trace down to the traffic of one replica."""

import math
import random

from tuner.workload.request import Request


def one_replica(requests: list[Request], replicas: int, seed: int) -> list[Request]:
    """A seeded share of the sessions, each kept whole. A request without a session is one by itself."""
    sessions = list(dict.fromkeys(request.session or request.line for request in requests))
    kept = set(random.Random(seed).sample(sessions, math.ceil(len(sessions) / replicas)))
    return [request for request in requests if (request.session or request.line) in kept]
