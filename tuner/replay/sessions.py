"""Sample a trace's sessions for loads, so that each load, and each prefix of one, has the trace's mix of requests."""

import bisect
import math
import random
from collections import Counter, defaultdict
from collections.abc import Set

from tuner.trace.request import Request

Session = list[Request]

# Multiples of the golden ratio fall as evenly as any sequence can, however few are taken.
_GOLDEN = (math.sqrt(5) - 1) / 2
# A tag with more values, such as a user id, would leave no two sessions alike.
_MAX_TAG_VALUES = 100
# The share of requests that may be of the wrong kind, beyond chance, before a part is not representative.
_SKEW = 0.1
_LOOK_AHEAD = 8
_SWAP_REACH = 4


def sessions_of(requests: list[Request]) -> list[Session]:
    """A request without a session is one by itself."""
    sessions: defaultdict[str | int, Session] = defaultdict(list)
    for request in requests:
        sessions[request.session or request.line].append(request)
    return list(sessions.values())


class SessionQueue:
    """A trace's sessions in a stratified order. Those that are taken go to the back, so they repeat last."""

    def __init__(self, requests: list[Request], used: Set[int], seed: int) -> None:
        """Sessions with one of the `used` lines come last, unless the others lack the trace's mix."""
        self._draws = random.Random(seed)
        tags = {tag for request in requests for tag in request.tags}
        self._keys = {key for key, count in Counter(key for key, _ in tags).items() if count <= _MAX_TAG_VALUES}
        sessions = sessions_of(requests)
        unused = [each for each in sessions if used.isdisjoint(request.line for request in each)]
        if len(unused) == len(sessions) or not self._is_representative(unused, sessions):
            unused = sessions
        first = {each[0].line for each in unused}
        self.unused = sum(map(len, unused))
        """How many requests can be taken before the used ones."""
        rest = [each for each in sessions if each[0].line not in first]
        self._sessions = self._stratified(unused) + self._stratified(rest)

    def take(self, count: int, streams: int = 1, span_s: float | None = None) -> list[Session]:
        """Up to `count` requests, in whole sessions.

        A session is cut only if its recorded turns span more than `span_s`, or to leave one for each of the streams.
        """
        parts = self._fitting(count, span_s, count)
        if len(parts) < min(streams, count, len(self._sessions)):
            parts = self._fitting(count, span_s, max(1, count // streams))
        left = [each for place, each in enumerate(self._sessions) if place not in parts]
        self._sessions = left + [self._sessions[place] for place in parts]
        return list(parts.values())

    def _fitting(self, count: int, span_s: float | None, most_turns: int) -> dict[int, Session]:
        parts: dict[int, Session] = {}
        for place, session in enumerate(self._sessions):
            part = self._within(session, span_s)[:most_turns]
            if len(part) <= count:
                parts[place], count = part, count - len(part)
            # Searching further for a session that fits would reach the ones that were taken last, and repeat them.
            if not count or place - len(parts) >= _LOOK_AHEAD:
                break
        return parts

    def _within(self, session: Session, span_s: float | None) -> Session:
        times = [request.time or 0.0 for request in session]
        if span_s is None or times[-1] - times[0] <= span_s:
            return session
        # Not always its beginning, whose prompts are the shortest.
        first = self._draws.randrange(max(1, bisect.bisect_right(times, times[-1] - span_s)))
        return session[first : bisect.bisect_right(times, times[first] + span_s)]

    def tags_of(self, request: Request) -> tuple[tuple[str, str], ...]:
        """Those of its tags whose mix every stretch of the order keeps."""
        return tuple(tag for tag in request.tags if tag[0] in self._keys)

    def _kind(self, session: Session) -> tuple[object, ...]:
        first, tags = session[0], self.tags_of(session[0])
        return tags, first.chat, first.temperature == 0, len(session).bit_length(), first.body[1].bit_length() // 2

    def _stratified(self, sessions: list[Session]) -> list[Session]:
        """Sorted by kind and size, and then taken in even strides through that order."""
        ordered = sorted(sessions, key=lambda each: (self._kind(each), each[0].output_tokens or 0, each[0].body[1]))
        phase = self._draws.random()
        ranks = sorted(range(len(ordered)), key=lambda rank: (rank * _GOLDEN + phase) % 1)
        return _balanced([ordered[rank] for rank in ranks])

    def _is_representative(self, part: list[Session], whole: list[Session]) -> bool:
        ours, all_kinds = (Counter(map(self._kind, each)) for each in (part, whole))
        if not part:
            return False
        skew = sum(abs(ours[kind] / len(part) - count / len(whole)) for kind, count in all_kinds.items()) / 2
        return skew <= _SKEW + math.sqrt(len(all_kinds) / len(part)) / 3


def _balanced(sessions: list[Session]) -> list[Session]:
    """Swap near neighbours so that every stretch has the mean prompt size, on which throughput depends."""
    if not sessions:
        return []
    sizes = [sum(request.body[1] for request in session) for session in sessions]
    mean = sum(sizes) / sum(map(len, sessions))
    excess = [size - mean * len(session) for size, session in zip(sizes, sessions, strict=True)]
    order, waiting, surplus = list[int](), list[int](), 0.0
    for place in range(len(sessions)):
        waiting.append(place)
        if len(waiting) == _SWAP_REACH:
            overdue = place - waiting[0] >= 2 * _SWAP_REACH
            _, chosen = min((abs(surplus + excess[each]), each) for each in waiting[: 1 if overdue else None])
            waiting.remove(chosen)
            order.append(chosen)
            surplus += excess[chosen]
    return [sessions[place] for place in (*order, *waiting)]
