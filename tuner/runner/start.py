"""One start of the engine: launch it, check what it serves, and warm it up."""

import threading
import time

from tuner.engine.deployment import Deployment
from tuner.engine.flags import flag_value, with_tuned
from tuner.engine.logs import cause_in
from tuner.engine.probe import Probe, starting_config
from tuner.engine.server import EngineFailure, Server
from tuner.engine.versions import streams_token_ids
from tuner.errors import SpectuneError
from tuner.models.hub import ModelCache
from tuner.replay.protocol import Target
from tuner.replay.run import replay
from tuner.replay.warm_up import anchor_plan, warm_up_plans
from tuner.runner.job import Job
from tuner.search.guided.depths import with_no_drafts
from tuner.search.messages import TrialPlan
from tuner.study.latency import samples_ms, statistics
from tuner.study.results import Phase, ServerFacts
from tuner.study.space import DEPTH
from tuner.trace.request import LoadPlan

_WARM_UP_S = 300


class Interrupted(Exception):
    """The trial stopped through no fault of its config. With a message, the node is at fault."""


class Disqualified(Exception):
    """The config must not be ranked, however fast it is."""


class Start:
    """The engine of one plan. Other threads may read `phase` and `log`, or set `cancelled`. Call `stop` in the end."""

    server: Server
    target: Target

    def __init__(
        self, job: Job, plan: TrialPlan, loads: list[LoadPlan], extra_args: list[str], cancelled: threading.Event
    ) -> None:
        """`loads` are those that it is to be warmed up for."""
        self._job, self._plan, self._loads, self._cancelled = job, plan, loads, cancelled
        self._baseline, self._extra_args = plan.baseline, extra_args
        self._config = plan.probe.configs[-1] if plan.probe else plan.trial.speculative_config
        self._cache = ModelCache(job.machine.hub_environment(job.work.spec.engine), job.work.spec.engine.args)
        self._is_launched = False
        args = with_tuned(job.work.deployment.args, plan.trial.candidate.engine_args)
        self.deployment = Deployment(args, job.work.deployment.folder, job.engine_version)
        self.gpu = " ".join(job.machine.gpus.describe()) if job.machine.gpus else ""
        self.probe = Probe(plan.probe.configs[-1]) if plan.probe else None
        self.phase, self.facts, self.warnings = Phase("starting"), ServerFacts(), list[str]()
        self.drafts_from_memory = (self._config or {}).get("method") == "suffix"
        self.answered: set[int] = set()
        """The lines of the trace that the running engine has answered."""

    def launch(self) -> None:
        job, spec = self._job, self._job.work.spec
        self.warnings = job.gpu_waiter.wait(lambda: self.enter(Phase("waiting for GPU memory")))
        started = time.monotonic()
        self.server, self._is_launched, self.answered = self._new_server(), True, set()
        models = [spec.model, *filter(None, [(self._config or {}).get("model")])]
        self.server.wait_until_healthy(lambda name: self.enter(Phase(name)), lambda: self._cache.partial_bytes(models))
        self.facts.start_s = time.monotonic() - started
        if self.probe:
            self.probe.require_working(self.log())
            self.facts.probed = True
        self.target = self._check_model(self.server)
        if self.deployment.engines > 1:
            self.facts.engines = self.deployment.engines
        if self.gpu and (tokens := self.deployment.graph_tokens(self.gpu)):
            self.facts.graph_tokens = tokens
        self._warm_up(self.server, self.target)

    def forget(self, lines: set[int], needed: int) -> None:
        """Launch an engine that drafts from memory anew, unless `needed` of these lines are new to it."""
        if self.drafts_from_memory and len(lines - self.answered) < needed:
            self.server.require_own_port()
            self.server.stop()
            self.launch()

    def enter(self, phase: Phase) -> None:
        if self._cancelled.is_set():
            raise Interrupted
        self.phase = phase

    def log(self) -> str:
        return self.server.log() if self._is_launched else ""

    def stop(self) -> None:
        if self._is_launched:
            self.server.stop()
        if self.probe:
            self.probe.close()

    def _new_server(self) -> Server:
        spec, machine, config, extra_args = self._job.work.spec, self._job.machine, self._config, self._extra_args
        args = with_tuned(spec.engine.args, self._plan.trial.candidate.engine_args)
        engine = spec.engine.model_copy(update={"args": args})
        if self.probe and self._plan.probe and self._baseline:
            depths = [each[DEPTH] for each in with_no_drafts(self._plan.probe.configs, self._baseline)]
            widest = max(load.metrics.peak_in_flight for load in self._baseline.loads.values())
            config = starting_config(self._plan.probe.configs[-1], depths, widest, self.deployment.args)
            (machine, engine), extra_args = self.probe.handed_to(machine, engine), [*extra_args, *self.probe.args]
        return Server(machine, engine, spec.model, config, extra_args)

    def _check_model(self, server: Server) -> Target:
        """Record what the server serves, and require the baseline's revision and context length."""
        spec, config = self._job.work.spec, self._config or {}
        try:
            served = server.api.served()
        except SpectuneError:
            server.check_serving("at start")
            raise
        revision = self._cache.revision(spec.model, flag_value(spec.engine.args, "--revision"))
        self.facts.max_model_len, self.facts.model_revision = served.max_model_len, revision
        if "model" in config:
            self.facts.draft_revision = self._cache.revision(config["model"], config.get("revision"))
        if self._baseline:
            context, baseline_revision = self._baseline.server.max_model_len, self._baseline.server.model_revision
            if context and served.max_model_len and served.max_model_len < context:
                raise Disqualified(f"it lowers max_model_len from {context:,} to {served.max_model_len:,}")
            if revision and baseline_revision and revision != baseline_revision:
                raise Interrupted(
                    f"the model is now revision {revision}, and the baseline's was {baseline_revision}. "
                    "Restore it to go on, or give this study another `name`"
                )
        return Target(server.api.url, served.models, server.api.api_key, streams_token_ids(self._job.engine_version))

    def _warm_up(self, server: Server, target: Target) -> None:
        def on_progress(_done: int) -> None:
            self.enter(Phase("warming up"))
            server.check("during warm-up")

        deadline_s = min(_WARM_UP_S, self._job.work.spec.engine.start_timeout_s)
        for plan in warm_up_plans(self._loads, self._job.bodies, deadline_s, on_gpu=bool(self._job.machine.gpus)):
            on_progress(0)
            done = replay(
                target, plan, self._job.bodies, salt="warm-up", processes=1, limits={}, on_progress=on_progress
            )
            if all(timing.outcome in ("error", "timeout") for timing in done.timings):
                server.check_serving("during warm-up")
                # One unlucky request is no reason to give up a start, but a stalled engine is.
                if done.timings[0].outcome == "timeout":
                    raise EngineFailure(f"{cause_in(server.log()) or 'the engine stalled'} (warm-up did not finish)")
        # A rate search has no step time that is the same in every start, so there a config needs this one too.
        # A probed start's would be of its deepest depth, and pass for noise between the starts of another.
        if self._baseline is None or (self._job.work.spec.slo_loads and not self.probe):
            plan = anchor_plan(list(self._job.work.loads.values()), self._job.bodies, deadline_s)
            done = replay(
                target, plan, self._job.bodies, salt="anchor", processes=1, limits={}, on_progress=on_progress
            )
            gaps, weights = samples_ms(done.timings, "chunk_gap")
            self.facts.anchor_step_ms = statistics(gaps, weights)["p50"] if len(gaps) else None
