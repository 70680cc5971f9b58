"""Measure one trial's loads on a running engine, stop at one that settles the trial, and gather its answers."""

import dataclasses

from msgspec.structs import replace

from tuner.engine.logs import cause_in
from tuner.engine.metrics import parse_reading, wait_until_idle
from tuner.engine.scorer import Scorer
from tuner.engine.server import EngineFailure, Server
from tuner.replay.protocol import Target
from tuner.replay.rate_search import STEPS, STEPS_UNAIDED, Guess, RateSearch
from tuner.replay.rate_step import Step
from tuner.replay.run import Transcript, most_processes, processes_for
from tuner.replay.summary import drop_chunk_counts
from tuner.runner import answers
from tuner.runner.capacity import measure_capacity
from tuner.runner.job import Job
from tuner.runner.measure import measure_load
from tuner.runner.start import Disqualified, Start
from tuner.search.eligibility import disqualification, refusals
from tuner.search.guided.early_end import EarlyEnd
from tuner.search.messages import TrialPlan, TrialResult
from tuner.search.soundness import excess_of_flaws, paired_loads
from tuner.study.answers import Answer
from tuner.study.metrics import SUSTAINED, Metrics
from tuner.study.results import LoadResult, Phase, Trial
from tuner.study.space import DEPTH, SCHEDULE
from tuner.trace.request import LoadPlan, Send

_LOAD_ATTEMPTS = 3
_STALL_S = 60


class _Pruned(Exception):
    pass


def load_plans(job: Job, plan: TrialPlan) -> dict[str, LoadPlan]:
    """What the trial sends at each load, in the order in which to measure them."""
    again = {name: each for (number, name), each in job.work.confirmation.items() if number == plan.round}
    plans = again if plan.trial.role == "confirmation" else job.work.loads
    # The objective comes first where a trial may be pruned on it.
    first = job.work.spec.objective_weights if job.work.spec.strategy == "guided" else {}
    names = sorted(plans, key=lambda name: name not in first)
    return {name: _as_baseline_sent(plans[name], plan.baseline, name) for name in names}


class Measurement:
    """Fills in one trial. If `run` raises, the trial keeps the loads that it has got through."""

    def __init__(self, job: Job, trial_plan: TrialPlan, start: Start, salt: str = "") -> None:
        """Trials that share a start each have their own `salt`, so that none finds its prompts in the prefix cache."""
        self._job, self._trial_plan, self._start, self._salt = job, trial_plan, start, salt
        self._trial, self._baseline = trial_plan.trial, trial_plan.baseline
        self._plans = load_plans(job, trial_plan)
        self._answers: dict[str, Transcript] = {}
        self.result = TrialResult(self._trial)

    def run(self) -> None:
        trial, start = self._trial, self._start
        self._warn_of_graphs()
        try:
            for name in self._plans:
                load = self._search_rate(name) if name in self._job.work.spec.slo_loads else self._measure(name)
                if trial.speculative_config:
                    drop_chunk_counts(load)
                    _trim_positions(load.metrics, trial.speculative_config[DEPTH] if start.probe else None)
                load.metrics.memory_peak_gib = start.server.memory.gib
                trial.loads[name] = load
                self._check_load(name, load, self._baseline.loads[name] if self._baseline else None)
        except _Pruned as error:
            trial.state, trial.reason = "pruned", str(error)
            return
        # Behind a wrapper, a stranger on the port shows only once the engine listens too.
        start.server.require_own_port()
        self._tokenize_and_score(start.server, start.target)
        trial.state = "complete"

    def sample(self) -> list[Answer]:
        return answers.sample(self._plans, self._answers, self._job.work.spec.show_text)

    def _warn_of_graphs(self) -> None:
        config = self._trial.speculative_config
        if self._start.gpu and self._baseline and config and SCHEDULE not in config:
            streams = max(load.metrics.mean_in_flight or 1 for load in self._baseline.loads.values())
            if why := self._start.deployment.beyond_graphs(self._start.gpu, streams, config[DEPTH]):
                self._warn(f"{why[0].upper()}{why[1:]}.")

    def _warn(self, *warnings: str) -> None:
        self._trial.warnings += [each for each in warnings if each not in self._trial.warnings]

    def _measure(self, name: str) -> LoadResult:
        """Measure one load, and repeat it with more senders if the client lagged, or once if a kernel compiled."""
        spec, plan = self._job.work.spec, self._plans[name]
        baseline = self._baseline.loads[name] if self._baseline else None
        lines = {send.request.line for send in plan.sends}
        self._start.forget(lines, len(lines))
        self._start.answered |= lines
        server, target, needed = self._start.server, self._start.target, self._trial_plan.needed_gain
        early = EarlyEnd(spec, baseline, needed) if baseline and needed and name == spec.objective_load else None

        def on_progress(done: int) -> None:
            self._start.enter(Phase(self._phase_name(name), done, len(plan.sends), self._share_done(done)))
            server.check(f"during the load {name}")

        processes = baseline.metrics.client_processes if baseline else processes_for(plan)
        for attempt in range(_LOAD_ATTEMPTS):
            on_progress(0)
            server.compiles()
            self._answers[name] = Transcript()
            load = measure_load(
                target,
                plan,
                self._job.bodies,
                salt=f"{spec.seed}:{name}:{attempt}{self._salt}",
                processes=processes,
                limits=spec.latency_limits(name),
                on_progress=on_progress,
                baseline=baseline,
                leave_out_too_long=baseline is None,
                answers=self._answers[name],
                enough=early.is_clear if early else None,
            )
            if load.metrics.failed:
                server.check_serving(f"during the load {name}")
                self._require_no_stall(server, name, load)
                if load.metrics.completed:
                    wait_until_idle(server.api)
            # A lagged constraint only gets a wider interval, so it is worth a repeat only with more senders.
            lagged, more = load.metrics.lagged or {}, max(processes, min(processes * 2, most_processes()))
            load.metrics.throttled = name in spec.objective_weights and spec.objective.metric in lagged
            limited = any(each.metric in lagged for each in spec.constraints_at(name))
            if server.compiles():
                if attempt == 0 and not self._start.drafts_from_memory:
                    continue
                self._warn(f"vLLM compiled a kernel during the load {name}, which held up some of its requests.")
            # A throttled load is cheaper to repeat than a start is to lose, unless the proposer would recall it.
            if not (load.metrics.throttled or (limited and more > processes)) or self._start.drafts_from_memory:
                break
            processes = more
        if early and not load.metrics.throttled and (short := early.outcome(load.timings)):
            self._trial.gain, reason = short
            del self._answers[name]
            raise _Pruned(reason)
        return load

    def _search_rate(self, name: str) -> LoadResult:
        """Measure a load with an SLO."""
        spec, trial, plan = self._job.work.spec, self._trial, self._plans[name]
        load, during = next(each for each in spec.loads if each.name == name), f"during the load {name}"
        steps = STEPS_UNAIDED if trial.role == "baseline" else STEPS
        start, lines = self._start, {send.request.line for send in plan.sends}

        def before_step(step: Step) -> tuple[Target, set[int]]:
            start.forget(lines, step.requests)
            start.server.compiles()
            return start.target, start.answered if self._start.drafts_from_memory else set()

        def on_progress(step: Step, done: int) -> None:
            share = min(1.0, (step.number + done / step.requests) / steps)
            phase = f"{self._phase_name(name)}, {step.label}"
            self._start.enter(Phase(phase, done, step.requests, self._share_done(share * len(plan.sends))))
            start.server.check(during)

        def after_step(sent: list[Send], result: LoadResult) -> None:
            start.answered |= {send.request.line for send in sent}
            if result.metrics.failed:
                start.server.check_serving(during)
                self._require_no_stall(start.server, name, result)
            if start.server.compiles():
                self._warn(f"vLLM compiled a kernel {during}, which held up some of its requests.")

        self._answers[name] = Transcript()
        # The same for all configs of the search, or of a round, which so get the same requests and arrivals.
        seed = f"{spec.seed}:{name}:{self._trial_plan.round if trial.role == 'confirmation' else 'search'}"
        result = measure_capacity(
            load,
            plan,
            self._job.bodies,
            RateSearch(load, self._guess(name), steps, len(plan.sends) if self._start.drafts_from_memory else None),
            seed=seed,
            salt=seed + self._salt,
            before_step=before_step,
            on_progress=on_progress,
            after_step=after_step,
            answers=self._answers[name],
        )
        result.metrics.throttled = name in spec.objective_weights and SUSTAINED in (result.metrics.lagged or {})
        return result

    def _guess(self, name: str) -> Guess | None:
        """Where a rate search begins: at the config's own last rate, at its predicted one, or at the baseline's."""
        trial, earlier = self._trial, self._trial_plan.earlier
        for known in (each for each in (earlier, self._baseline) if each and name in each.loads):
            if guess := Guess.of(known.loads[name].metrics, same_config=known.candidate == trial.candidate):
                predicted = trial.prediction and trial.prediction.loads.get(name, {}).get(SUSTAINED)
                return dataclasses.replace(guess, rate=predicted) if predicted else guess
        return None

    def _phase_name(self, load: str) -> str:
        if not (self._start.probe and (config := self._trial.speculative_config)):
            return f"load {load}"
        return f"{'a depth schedule' if SCHEDULE in config else f'depth {config[DEPTH]}'}, load {load}"

    def _share_done(self, requests: float) -> float:
        """Of all the trial's requests, once this many of the running load's are done."""
        earlier = sum(len(self._plans[each].sends) for each in self._trial.loads)
        return (earlier + requests) / sum(len(each.sends) for each in self._plans.values())

    def _require_no_stall(self, server: Server, name: str, load: LoadResult) -> None:
        """Fail the trial if its engine went silent. A saturated one also leaves requests open, but keeps streaming."""
        limits = next(each for each in self._job.work.spec.loads if each.name == name)
        silent_s = load.metrics.stalled_s or 0
        if silent_s >= min(_STALL_S, (limits.deadline_s - limits.duration_s) / 2):
            stall = f"the engine stalled in mid-stream during the load {name}: no token for {silent_s:.0f} s"
            raise EngineFailure(f"{cause} ({stall})" if (cause := cause_in(server.log())) else stall)

    def _check_load(self, name: str, load: LoadResult, baseline: LoadResult | None) -> None:
        """End the trial if this load shows it to be failed, disqualified or hopeless."""
        if baseline is None and load.metrics.acceptance_length is not None:
            raise EngineFailure(
                "the baseline speculates; remove the speculative config from the engine's config file or wrapper"
            )
        spec, trial, last = self._job.work.spec, self._trial, len(self._trial.loads) == len(self._plans)
        if baseline is None and (reason := refusals(trial, finished=last)):
            raise EngineFailure(reason)
        if reason := disqualification(name, load, baseline):
            raise Disqualified(reason)
        if not load.metrics.completed:
            raise EngineFailure(f"no request completed at the load {name}: {load.timings[0].error}")
        if self._baseline and (excess := excess_of_flaws(paired_loads([(trial, self._baseline)]))) and excess.clear:
            self.result.unsound = True
            raise Disqualified(excess.text)
        metric = spec.objective.metric
        if name in spec.objective_weights and metric in load.metrics.approximate and load.metrics.value(metric) is None:
            raise EngineFailure(f"the server counted no tokens, so {metric} is unknown; choose another objective")
        for metric in spec.slo_loads.get(name, ()):
            if metric in load.metrics.approximate and load.metrics.value(metric) is None:
                raise EngineFailure(f"the server counted no tokens, so {metric} is unknown; take it out of the SLO")
        if not last and self._trial_plan.hopeless and (reason := self._trial_plan.hopeless(trial)):
            raise _Pruned(reason)

    def _tokenize_and_score(self, server: Server, target: Target) -> None:
        """Have the server tokenise and score. It comes last, so that it disturbs no load."""
        job, trial, trial_plan, result = self._job, self._trial, self._trial_plan, self.result

        def carry_on() -> None:
            self._start.enter(Phase("reading answers", share=1.0))

        scorer = Scorer(server.api, target.models, carry_on, self._start.facts.max_model_len or None)
        result.answers = self.sample()
        if self._baseline:
            theirs = trial_plan.baseline_answers
            if theirs and (scores := answers.score_own(job, scorer, result.answers, theirs)) is not None:
                result.scores = {trial.number: scores}
            return
        if trial.role == "baseline":
            self._start.facts.tokenized = scorer.tokenizer_digest()
            self._start.facts.kv_cache_dtype = parse_reading(server.api.get("/metrics")).kv_cache_dtype
        # The simulator's drafts do not follow its text.
        if trial.role == "baseline" and trial_plan.lookups and "simulated" not in (job.engine_version or ""):
            trial.offline = answers.replay_offline(job, scorer, self._answers, trial_plan.lookups)
        # The first baseline's scores serve only the current config, and a retune's first candidate.
        if trial.role == "confirmation" or job.work.spec.start_from or job.work.spec.current:
            self._start.facts.can_score = scorer.can_score()
        if self._start.facts.can_score:
            result.answers = answers.with_controls(job, scorer, result.answers)
            result.scores = answers.score(job, scorer, trial_plan.differing)


def _trim_positions(metrics: Metrics, depth: int | None) -> None:
    """A probed engine counts as many positions as its deepest depth has."""
    if depth and metrics.acceptance_per_position and metrics.accepted_length_distribution:
        del metrics.acceptance_per_position[depth:], metrics.accepted_length_distribution[depth + 1 :]


def _as_baseline_sent(plan: LoadPlan, baseline: Trial | None, name: str) -> LoadPlan:
    """The plan cut to the requests that the baseline got through, which a candidate gets whatever its own speed."""
    if baseline is None or baseline.loads[name].metrics.capacity:
        return plan
    kept = {timing.position for timing in baseline.loads[name].timings if timing.outcome != "too_long"}
    return replace(plan, sends=[send for send in plan.sends if send.position in kept], send_for_s=None)
