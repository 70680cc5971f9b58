"""The strategy `guided`: measure only a config that could still change the answer, and prune a hopeless trial."""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from tuner.engine.proposers import LOOKUP_METHODS
from tuner.search.budget import has_time
from tuner.search.confirmation import meets_min_gain
from tuner.search.contenders import is_spent, untuned_contenders
from tuner.search.guided.depths import fastest
from tuner.search.guided.model import Forecast, Model, scheduled
from tuner.search.guided.opening import (
    USUAL_DEPTH,
    first_config,
    probed_ceiling,
    promise,
    replayed_ceiling,
    speed_to_beat,
)
from tuner.search.messages import ProbePlan, TrialPlan
from tuner.search.outlook import WORTH_A_START, Outlook, outlook
from tuner.search.ranking import judge, objective_value
from tuner.search.samplers import Proposal, Sampler, started, untried
from tuner.search.standing import feasible_current, least_gain, standing
from tuner.study.metrics import SUSTAINED
from tuner.study.results import Check, DepthFigures, ServerFacts, Trial, baseline_of
from tuner.study.schema import StudySpec
from tuner.study.space import DEPTH, SCHEDULE, Branch, Candidate, SpeculativeConfig, config_key, drafter_of, variant_of
from tuner.study.wording import drafter_label, gain_text, speed_text

# The gain that one more depth in a running start must be expected to add.
_WORTH_ITS_LOADS = 0.004
# The same for a start, with a winner in hand and a drafter that is well known.
_WORTH_A_LATE_START = 0.05
# The least for either where it takes a rate search, which is long, and good to only about twice this.
_WORTH_A_RATE_SEARCH = 0.025
# Each depth that a start can switch to takes CUDA graphs of its own.
_MAX_PROBED = 8
_SCHEDULE_LEAD = 1.5
_MAX_FAILURES = 2
_BLIND_STARTS = 3
_MAX_SCHEDULES = 2
_MAX_CONFIGS = 500
_CLEARLY = 0.05
_LIKELY = 0.8


class GuidedSampler(Sampler):
    """Measures each drafter once, predicts its other configs from that, and starts those that promise a gain."""

    def __init__(
        self, spec: StudySpec, branches: list[Branch], schedulable: Collection[str], probeable: Collection[str] = ()
    ) -> None:
        """`schedulable` are the methods for which the engine takes a depth schedule, and `probeable` the probe."""
        super().__init__(spec, branches)
        self._schedulable, self._probeable = schedulable, probeable
        self._drafters: defaultdict[str, list[SpeculativeConfig]] = defaultdict(list)
        for config in self.space.configs.values():
            self._drafters[drafter_of(config)].append(config)
        for drafter, members in self._drafters.items():
            if len(members) > _MAX_CONFIGS:
                self._drafters[drafter] = random.Random(spec.seed).sample(members, _MAX_CONFIGS)

    def likely_more(self, trials: list[Trial]) -> int:
        # Without the probe, the best drafter usually gets a second start.
        spare = any(configs[0]["method"] not in self._probeable for configs in self._drafters.values())
        # The current config's start measures only its own depth, so its drafter usually gets another.
        begun = sum(trial.has_own_start and trial.role == "search" for trial in started(trials))
        return min(super().likely_more(trials), max(0, len(self._drafters) + spare - begun))

    def side_by_side(self, trials: list[Trial]) -> int:
        # After each drafter's first start, every result decides whether the next is worth its GPU minutes.
        return len(self._drafters.keys() - {drafter_of(trial.speculative_config) for trial in started(trials)})

    def pending(self, trials: list[Trial]) -> SpeculativeConfig | None:
        if (baseline := baseline_of(trials)) is None:
            return super().pending(trials)
        # A drafter that has failed is reported as such, with or without its second try.
        failed = {drafter_of(e.speculative_config) for e in started(trials) if e.state in ("failed", "disqualified")}
        if (config := self._unmeasured_drafter(trials, baseline)) and drafter_of(config) not in failed:
            return config
        return next((each.config for each in self._promising(trials, baseline)), None)

    def passed_over(self, trials: list[Trial]) -> list[str]:
        if (baseline := baseline_of(trials)) is None:
            return []
        begun = {drafter_of(trial.speculative_config) for trial in started(trials)}
        return [
            f"{drafter_label(configs[0])} needed no start: on the baseline's answers it yields at most "
            f"{ceiling:.2f} tokens a step, which is too few to win."
            for drafter, configs in self._drafters.items()
            if drafter not in begun
            and self._is_beaten(trials, baseline, ceiling := replayed_ceiling(self._spec, baseline, configs))
        ]

    def lookups(self) -> list[SpeculativeConfig]:
        return [config for config in self.space.configs.values() if config["method"] in LOOKUP_METHODS]

    def plan(self, trials: list[Trial], trial: Trial, baseline: Trial, *, may_probe: bool) -> TrialPlan:
        finished = [each for each in trials if each.state != "running"]
        if may_probe and len(configs := self._to_probe(trials, trial.speculative_config or {})) > 1:
            follow = functools.partial(self._next_depth, finished, TrialPlan(trial, baseline), configs)
            return TrialPlan(trial, baseline, probe=ProbePlan(configs, follow))
        return self._plan(finished, trial, baseline)

    def _plan(
        self, trials: list[Trial], trial: Trial, baseline: Trial, dealt: list[SpeculativeConfig] | None = None
    ) -> TrialPlan:
        """`dealt` are the configs that the trial's start can measure besides."""
        # What a drafter's other depths would do has to be known before its trial may be cut short.
        is_known = trial.depths or Model(self._spec, trials, baseline).knows(trial.speculative_config or {})
        needed = self._leader_gain(trials) if is_known else None
        return TrialPlan(trial, baseline, hopeless=functools.partial(self._hopeless, trials, dealt), needed_gain=needed)

    def _to_probe(self, trials: list[Trial], config: SpeculativeConfig) -> list[SpeculativeConfig]:
        """The configs to measure in the same start as this one. None where a probe has failed, or has told enough."""
        own = [each for each in started(trials) if variant_of(each.speculative_config) == variant_of(config)]
        has_told = any(each.server.probed or each.state in ("failed", "disqualified") for each in own)
        is_broken = any(each.server.probed is False for each in trials)
        is_fixed = SCHEDULE in config or config.get("parallel_drafting") or config["method"] not in self._probeable
        if has_told or is_broken or is_fixed:
            return []
        alike = [each for each in self.space.configs.values() if variant_of(each) == variant_of(config)]
        alike.sort(key=lambda each: each[DEPTH])
        places = np.unique(np.linspace(0, len(alike) - 1, min(len(alike), _MAX_PROBED)).round())
        return [alike[int(place)] for place in places] if len(untried(alike, trials)) > 1 else []

    def _next_depth(
        self,
        trials: list[Trial],
        opening: TrialPlan,
        dealt: list[SpeculativeConfig],
        figures: list[DepthFigures],
        done: list[Trial],
    ) -> TrialPlan | None:
        """Inside a probed start: first the depth that decodes fastest, and then each that could still win."""
        spec, baseline = self._spec, opening.baseline or opening.trial
        if not done:
            config = fastest(spec, untried(dealt, trials) or dealt, figures, USUAL_DEPTH)
            trial = replace(
                opening.trial,
                candidate=Candidate(config),
                prediction=None,
                depths=figures,
                server=ServerFacts(probed=True),
            )
            if self._is_beaten(trials, baseline, probed_ceiling(spec, baseline, figures)):
                trial.state, trial.reason = "pruned", "at no depth does it decode nearly as fast as the leader"
            return self._plan(trials, trial, baseline, dealt)
        if done[-1].loads:
            judge(spec, done[-1], baseline)
        known = [*trials, *done]
        if not has_time(spec, known) or not (forecasts := self._promising(known, baseline, dealt=dealt)):
            return None
        trial = Trial(
            known[-1].number + 1,
            "search",
            Candidate(forecasts[0].config),
            prediction=forecasts[0].prediction,
            server=ServerFacts(probed=True, start_of=done[0].number),
        )
        return self._plan(known, trial, baseline, dealt)

    def _choose(self, trials: list[Trial]) -> Proposal | None:
        if (baseline := baseline_of(trials)) is None:
            return None
        if config := self._unmeasured_drafter(trials, baseline):
            return config, None
        # Nothing has a ratio to an objective of 0, as the baseline's goodput may be.
        if not objective_value(self._spec, baseline) and (left := self._untried(trials)):
            # A rate search is too long to spend the whole budget blindly, once something meets the SLO.
            found = self._spec.objective.metric == SUSTAINED and untuned_contenders(self._spec, trials)
            if not found or len(started(trials)) < _BLIND_STARTS * len(self._drafters):
                return self._ask_tpe(trials, left), None
        if not (forecasts := self._promising(trials, baseline)):
            return None
        chosen = forecasts[0]
        if not chosen.trusted:
            doubtful = {config_key(each.config): each for each in forecasts if not each.trusted}
            chosen = doubtful[config_key(self._ask_tpe(trials, [each.config for each in doubtful.values()]))]
        return chosen.config, chosen.prediction

    def _unmeasured_drafter(self, trials: list[Trial], baseline: Trial) -> SpeculativeConfig | None:
        """Each drafter that could win gets one start. If that gives nothing, it gets another."""
        spec, begun, leader = self._spec, started(trials), self._leader_gain(trials) or 0
        new, again = list[SpeculativeConfig](), list[SpeculativeConfig]()
        for drafter, configs in self._drafters.items():
            own = [trial for trial in begun if drafter_of(trial.speculative_config) == drafter]
            # A trial that was cut short says enough only as long as a better one stands.
            cut = [each for each in own if each.state == "pruned" and not each.loads]
            told = any(each.gain and each.gain.ratio and (each.loads or each.gain.ratio < leader) for each in own)
            told |= any(self._is_beaten(trials, baseline, probed_ceiling(spec, baseline, e.depths)) for e in cut)
            if not own and not self._is_beaten(trials, baseline, replayed_ceiling(spec, baseline, configs)):
                new.append(first_config(spec, baseline, configs, begun))
            elif own and not (told or any(each.state == "running" for each in own)) and len(own) < _MAX_FAILURES:
                again += _second_try(untried(configs, trials), own, cut)
        new.sort(key=lambda config: -promise(spec, baseline, config, self._probeable))
        return next(iter(new or again), None)

    def _is_beaten(self, trials: list[Trial], baseline: Trial, ceiling: float | None) -> bool:
        """Whether a drafter with this ceiling is behind a config that is likely to be confirmed."""
        likely = (each for each in self._feasible(trials) if outlook(trials, each).chance > _LIKELY)
        return ceiling is not None and any(ceiling < speed_to_beat(self._spec, baseline, each) for each in likely)

    def _promising(
        self,
        trials: list[Trial],
        baseline: Trial,
        drafter: str | None = None,
        dealt: list[SpeculativeConfig] | None = None,
    ) -> list[Forecast]:
        """The unmeasured configs that are worth a start, or those of `dealt` that are worth their loads. Best first."""
        model, bar = Model(self._spec, trials, baseline), self._bar(trials, with_fallback=bool(dealt))
        has_winner = bool(self._feasible(trials))
        has_winner |= bool((current := feasible_current(trials)) and meets_min_gain(self._spec, current.gain))
        settled = has_winner and len(started(trials)) >= 2 * max(len(self._drafters), 2)

        def worth(forecast: Forecast) -> float:
            # Until something is feasible, being feasible is what counts.
            return forecast.expected_improvement(forecast.log_gain - 1 if bar is None else bar)

        found = []
        for configs in [dealt] if dealt else self._drafters.values():
            if drafter in (None, drafter_of(configs[0])) and model.knows(configs[0]):
                plain = [each for config in _not_ruled_out(configs, trials) if (each := model.forecast(config))]
                found += plain
                # A schedule must promise more than one depth could: it is the less proven feature.
                schedule = self._schedule(model, configs, trials)
                if schedule and worth(schedule) > _SCHEDULE_LEAD * max(map(worth, plain), default=0):
                    found.append(schedule)
        probed = {drafter_of(each.speculative_config) for each in trials if each.server.probed}

        def price(forecast: Forecast) -> float:
            if dealt:
                return _WORTH_ITS_LOADS
            is_known = settled or (has_winner and drafter_of(forecast.config) in probed)
            return _WORTH_A_LATE_START if is_known and forecast.covered else WORTH_A_START

        least = _WORTH_A_RATE_SEARCH if self._spec.objective.metric == SUSTAINED else 0.0
        found = [each for each in found if worth(each) > max(price(each), least)]
        return sorted(found, key=lambda each: worth(each) * (math.exp(each.log_gain) if bar is None else 1))[::-1]

    def _bar(self, trials: list[Trial], *, with_fallback: bool) -> float | None:
        """The log gain to beat. None while nothing meets the constraints."""
        gains = list(
            filter(None, [self._leader_gain(trials, with_fallback=with_fallback), least_gain(self._spec, trials)])
        )
        return math.log(max(gains)) if gains else None

    def _leader_gain(self, trials: list[Trial], *, with_fallback: bool = True) -> float | None:
        """The best gain, less what its nearness to a limit will cost. `with_fallback` counts only the likely ones."""
        found = [(each.gain, outlook(trials, each)) for each in self._feasible(trials)]
        gains = (
            gain.ratio * math.exp(min(0, Outlook(1, 1).price - seen.price))
            for gain, seen in found
            if gain and gain.ratio and (seen.chance > _LIKELY or not with_fallback)
        )
        return max(gains, default=None)

    def _feasible(self, trials: list[Trial]) -> list[Trial]:
        """The contenders that met every limit, without those whose confirmation could not settle one."""
        met = (each for each in untuned_contenders(self._spec, trials) if not each.broken)
        spec = self._spec
        return [each for each in met if not (is_spent(spec, trials, each) and standing(spec, trials, each) == "doubt")]

    def _schedule(self, model: Model, configs: list[SpeculativeConfig], trials: list[Trial]) -> Forecast | None:
        begun = started(trials)
        derived = [each for each in begun if each.role == "search" and SCHEDULE in (each.speculative_config or {})]
        own = [each for each in begun if each.state == "complete" and each.speculative_config in configs]
        taken = any(drafter_of(each.speculative_config) == drafter_of(configs[0]) for each in derived)
        if configs[0]["method"] not in self._schedulable or not own or taken or len(derived) >= _MAX_SCHEDULES:
            return None
        best = max(own, key=lambda each: each.gain.ratio if each.gain else 0)
        variant = [config for config in configs if variant_of(config) == variant_of(best.speculative_config)]
        return scheduled(self._spec, model, variant, best)

    def _hopeless(self, trials: list[Trial], dealt: list[SpeculativeConfig] | None, trial: Trial) -> str | None:
        """Why a running trial should skip its other loads."""
        if (baseline := baseline_of(trials)) is None or not self._spec.objective_weights.keys() <= trial.loads.keys():
            return None
        so_far = replace(trial, state="pruned")
        judge(self._spec, so_far, baseline)
        bar, gain = self._bar(trials, with_fallback=bool(dealt)), so_far.gain
        if broken := [check for check in so_far.broken if check.violation > _CLEARLY]:
            reason = broken[0].text
        elif bar is not None and gain and gain.ratio and math.log(gain.ratio) < bar - _CLEARLY:
            reason = f"it is {gain_text(gain)} the baseline, and to win must be {speed_text(math.exp(bar))}"
        else:
            return None
        # Its other loads would still tell whether another depth meets their constraints.
        others = self._promising([*trials, so_far], baseline, drafter_of(trial.speculative_config), dealt)
        return None if others else reason


def _second_try(left: list[SpeculativeConfig], own: list[Trial], cut: list[Trial]) -> list[SpeculativeConfig]:
    """The config nearest to one that was cut short, or after a failure the shallowest. Empty if none is left."""
    if cut:
        return sorted(left, key=lambda config: abs(config[DEPTH] - (cut[0].speculative_config or {})[DEPTH]))[:1]
    variants = {variant_of(trial.speculative_config) for trial in own}
    return sorted(left, key=lambda config: (variant_of(config) in variants, config[DEPTH]))[:1]


def _not_ruled_out(configs: list[SpeculativeConfig], trials: list[Trial]) -> list[SpeculativeConfig]:
    """What failed at one depth will fail deeper too, and unsound answers rule out every depth."""
    limits: dict[str, float] = {}
    for trial in started(trials):
        if trial.state in ("failed", "disqualified") and (config := trial.speculative_config):
            depth = 0 if trial.gain else config[DEPTH]
            limits[variant_of(config)] = min(depth, limits.get(variant_of(config), depth))

    for variant, depth in _past_their_limits(trials).items():
        limits[variant] = min(depth, limits.get(variant, depth))
    return [each for each in untried(configs, trials) if each[DEPTH] < limits.get(variant_of(each), math.inf)]


def _past_their_limits(trials: list[Trial]) -> dict[str, int]:
    """By variant, the least depth that clearly breaks a limit, and by more than a shallower depth does."""
    broken: defaultdict[tuple[str, ...], list[tuple[int, Check]]] = defaultdict(list)
    for trial in started(trials):
        for check in trial.broken:
            key = variant_of(trial.speculative_config), check.metric, check.load, check.kind
            broken[key].append(((trial.speculative_config or {})[DEPTH], check))
    depths: dict[str, int] = {}
    for (variant, *_), found in broken.items():
        for (_, before), (depth, check) in itertools.pairwise(sorted(found, key=lambda each: each[0])):
            if check.violation > before.violation + _CLEARLY:
                depths[variant] = min(depth, depths.get(variant, depth))
    return depths
