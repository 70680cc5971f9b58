"""Search the flags of `engine.tune`, once the drafter and the depth are settled."""

from msgspec.structs import replace

from tuner.engine.tuned_flags import flag_choices, flag_sets
from tuner.search.budget import round_starts, starts_left, tuning_starts
from tuner.search.contenders import untuned_contenders
from tuner.search.optuna_study import Space, ask_tpe
from tuner.search.ranking import ranked
from tuner.search.standing import feasible_current
from tuner.study.results import Trial
from tuner.study.schema import StudySpec
from tuner.study.space import Branch, Candidate, SpeculativeConfig, config_key

# Flags can turn a small loss into a gain, as when a drafted batch outgrows the CUDA graphs.
_WORTH_TUNING = 0.85
# When this many sets of flags have failed and none has worked, a flag is probably misspelt.
_MAX_FAILURES = 2

Words = tuple[str, ...]


class FlagTuner:
    """Tries each set of flags without speculation, and then with the leading config, so both get the same chance."""

    def __init__(self, spec: StudySpec) -> None:
        self._spec = spec
        # Optuna's space is one of configs, so each set of flags poses as a config.
        self._space = Space([Branch(0, "flags", flag_choices(spec.engine))])
        self._sets = {words: {"method": "flags", **values} for words, values in flag_sets(spec.engine).items()}

    def starts_owed(self, trials: list[Trial]) -> int:
        """How many starts the search of configs has to leave for tuning."""
        if not self._sets:
            return 0
        made = sum(each.has_own_start and each.state != "interrupted" for each in trials)
        affordable = made + starts_left(self._spec.budget, trials)
        return max(0, tuning_starts(len(self._sets), affordable) - len(_tuned(trials)))

    def propose(self, trials: list[Trial], *, new_flags: bool) -> Trial | None:
        """The trial to follow `trials`. Without `new_flags`, only a new leader catches up with the baseline."""
        if not self._sets:
            return None
        spec, tuned, leader = self._spec, _tuned(trials), self._leader(trials)
        plain = [each for each in ranked(spec, tuned) if not each.speculative_config]
        led = [each for each in tuned if leader and each.speculative_config == leader]
        # Past its share of the budget, tuning also leaves room for a second round of the confirmation.
        spare = starts_left(spec.budget, trials) - round_starts(spec)
        beyond_share = spare - round_starts(spec) * (not self.starts_owed(trials))
        tried = {each.candidate.engine_args for each in led}
        behind = [each for each in plain if each.state == "complete" and each.candidate.engine_args not in tried]
        if leader and behind and (spare if new_flags or not led else beyond_share) > 0:
            return Trial(len(trials), "tuning", Candidate(leader, behind[0].candidate.engine_args))
        hopeless = len(plain) >= _MAX_FAILURES and all(each.state == "failed" for each in plain)
        if not new_flags or hopeless or beyond_share < 1 + bool(leader):
            return None
        # Each side's results guide in turn, since their best flags may differ.
        words = self._next_flags(plain, guide=led if led and len(plain) % 2 else plain)
        return Trial(len(trials), "tuning", Candidate(None, words)) if words else None

    def _leader(self, trials: list[Trial]) -> SpeculativeConfig | None:
        """The config to tune: the one that would be recommended without flags, or else the nearest to that."""
        if order := untuned_contenders(self._spec, trials):
            return order[0].speculative_config
        near = [
            (each is feasible_current(trials), each.gain.ratio, each.number)
            for each in trials
            if each.tries_config and each.state != "disqualified" and each.gain and each.gain.ratio >= _WORTH_TUNING
        ]
        return trials[max(near)[-1]].speculative_config if near else None

    def _next_flags(self, tried: list[Trial], guide: list[Trial]) -> Words | None:
        """The last value of every flag, then the first, and from there Optuna's TPE."""
        done = {each.candidate.engine_args for each in tried}
        untried = {config_key(values): words for words, values in self._sets.items() if words not in done}
        ends = [each for each in (next(reversed(self._sets)), next(iter(self._sets))) if each not in done]
        if ends or not untried:
            return next(iter(ends), None)
        history = [
            replace(each, role="search", candidate=Candidate(self._sets[each.candidate.engine_args])) for each in guide
        ]
        return untried[ask_tpe(self._spec, self._space, history, list(untried))]


def _tuned(trials: list[Trial]) -> list[Trial]:
    return [each for each in trials if each.role == "tuning" and each.state != "interrupted"]
