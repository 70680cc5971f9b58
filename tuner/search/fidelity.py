"""Whether a config's answers are as sound as the baseline's. A broken config can be the fastest."""

import math
import statistics
import zlib
from dataclasses import dataclass

from msgspec.structs import replace

from tuner.study.configs import SCHEDULE, variant_of
from tuner.study.results import Fidelity, LoadResult, Trial
from tuner.study.wording import counted

_LOOP_CHARACTERS = 400
_MIN_LOOP_CHARACTERS = 40
# zlib packs prose to about 0.6 of its size, and JSON or code to 0.3.
_LOOP_COMPRESSION = 0.12
_LENGTH_DEPARTURE = 0.15
_SURE = 3.0
# In nats per token. Sound sampled answers differ by about the first; random tokens lose 6 to 11.
_SCORE_NOISE = 0.5
_GARBAGE = 4.0


@dataclass(frozen=True)
class Score:
    """The mean log probability per token of a config's answer and of the baseline's, under the baseline."""

    greedy: bool
    ours: float
    theirs: float


def loops(answer: str) -> bool:
    """Whether an answer ends by repeating itself."""
    tail = answer[-_LOOP_CHARACTERS:].encode(errors="replace")
    # Less zlib's header and checksum, which would hide a short loop.
    return len(tail) >= _MIN_LOOP_CHARACTERS and len(zlib.compress(tail)) - 10 < _LOOP_COMPRESSION * len(tail)


def departure(name: str, load: LoadResult, baseline: LoadResult) -> str | None:
    """How a load's answers depart from the baseline's by more than chance and numerics would explain."""
    ours, theirs, count = load.metrics.get("looped") or 0, baseline.metrics.get("looped") or 0, len(load.timings)
    pooled = (ours + theirs) / (2 * count)
    if ours > theirs and ours - theirs >= _SURE * math.sqrt(2 * count * pooled * (1 - pooled)):
        return f"{counted(ours, 'answer')} of {count:,} at {name} end in a loop, against the baseline's {theirs}"
    lengths = {timing.position: timing.output_tokens for timing in baseline.timings if timing.outcome == "completed"}
    pairs = [
        (timing.output_tokens, lengths[timing.position])
        for timing in load.timings
        # Without usage, a count is one of chunks, which speculation lowers.
        if timing.outcome == "completed" and timing.position in lengths and timing.counted != "none"
    ]
    if len(pairs) < 5:
        return None
    shifts = [math.log((1 + mine) / (1 + other)) for mine, other in pairs]
    shift, error = statistics.fmean(shifts), statistics.stdev(shifts) / math.sqrt(len(shifts))
    # Wider for few requests, as Student's t is.
    if abs(shift) > max(_LENGTH_DEPARTURE, (_SURE + 20 / len(shifts)) * error):
        return f"its answers at {name} are typically {math.exp(shift):.2f} times as long as the baseline's"
    return None


def apply_scores(trials: list[Trial], scores: dict[int, list[Score]]) -> list[Trial]:
    """Record the scores of these trials, and disqualify a clear drop. Returns the trials that changed."""
    changed = {}
    for number, found in scores.items():
        trial = changed[number] = trials[number]
        trial.fidelity = replace(
            trial.fidelity or Fidelity(),
            scored=len(found),
            logprob=statistics.fmean(each.ours for each in found) if found else None,
            baseline_logprob=statistics.fmean(each.theirs for each in found) if found else None,
        )
        if reason := _drop(found):
            trial.state, trial.feasible, trial.reason = "disqualified", False, reason
    for broken in [trial for trial in changed.values() if trial.state == "disqualified"]:
        variant = variant_of(broken.speculative_config, SCHEDULE)
        for trial in trials:
            alike = trial.role == "search" and variant_of(trial.speculative_config, SCHEDULE) == variant
            if alike and trial.state in ("complete", "pruned") and trial.number not in scores:
                trial.state, trial.feasible = "disqualified", False
                trial.reason = f"it differs only in depth from trial {broken.number}, whose answers are unsound"
                changed[trial.number] = trial
    return list(changed.values())


def _drop(scores: list[Score]) -> str | None:
    """Greedy and sampled requests go through different code, so one kind may be broken alone."""
    for greedy, kind in ((True, "greedy"), (False, "sampled")):
        if not (group := [each for each in scores if each.greedy == greedy]):
            continue
        drops = [each.theirs - each.ours for each in group]
        error = max(statistics.pstdev(drops), _SCORE_NOISE) / math.sqrt(len(drops))
        # A few ruined answers among sound ones would hide in the spread that they cause.
        ruined = sum(drop > _GARBAGE for drop in drops) - sum(drop < -_GARBAGE for drop in drops)
        if ruined >= min(2, len(drops)) or statistics.fmean(drops) > (_SURE + 6 / len(drops)) * error:
            ours, theirs = (statistics.fmean(getattr(each, side) for each in group) for side in ("ours", "theirs"))
            return (
                f"its {kind} answers are unsound: the baseline gives them a log probability of {ours:.2f} per token, "
                f"and its own {theirs:.2f}"
            )
    return None
