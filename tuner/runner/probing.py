"""Have the depth probe measure every depth of a start: its yield from whole requests, and its cost from mixed steps."""

import contextlib
import itertools
import time
from collections.abc import Callable

from msgspec.structs import replace

from tuner.engine.metrics import wait_until_idle
from tuner.engine.probe import Probe, ProbeFailure, Step
from tuner.engine.server import EngineFailure
from tuner.replay.run import processes_for, replay
from tuner.runner.job import Job
from tuner.runner.start import Start
from tuner.search.guided.depths import (
    FULL_BATCH,
    Drafting,
    batch_of,
    depth_figures,
    drafting_of,
    has_enough,
    sample_size,
    with_no_drafts,
)
from tuner.search.messages import TrialPlan
from tuner.study.metrics import Timing
from tuner.study.results import DepthFigures, LoadResult, Phase
from tuner.study.space import DEPTH, SpeculativeConfig
from tuner.trace.request import LoadPlan, Request, Send

_MAX_WAVES = 40


class _WaveOver(Exception):
    pass


def measure_depths(
    job: Job, start: Start, probe: Probe, plan: TrialPlan, loads: dict[str, LoadPlan]
) -> list[DepthFigures]:
    """Each depth's figures at each load. A load whose answers are too short to time has none."""
    if plan.probe is None or plan.baseline is None:
        return []
    probing, spec, baseline = _Probing(job, start, probe), job.work.spec, plan.baseline.loads
    try:
        served = _served(loads[spec.main_load], baseline[spec.main_load])
        sample = [request for request, _ in served[: sample_size(len(served))]]
        measured = {config[DEPTH]: probing.drafting(config, sample) for config in plan.probe.configs}
        drafting = {depth: each for depth, each in measured.items() if each}
        if len(drafting) < len(measured):
            return []
        configs = with_no_drafts(plan.probe.configs, plan.baseline)
        drafting = {config[DEPTH]: drafting.get(config[DEPTH], Drafting()) for config in configs}
        by_batch, figures = dict[int, list[Step]](), []
        for name in (load.name for load in spec.loads):
            if (batch := batch_of(baseline[name].metrics, drafting.values())) not in by_batch:
                by_batch[batch] = probing.mixed_steps(configs, _served(loads[name], baseline[name]), batch)
            figures += depth_figures(name, by_batch[batch], drafting, baseline[name].metrics.chunk_gap_p50_ms)
    except EngineFailure as error:
        # It came through its warm-up at one depth, so a plain start is to decide whether the config is at fault.
        raise ProbeFailure(str(error)) from None
    return figures


def _served(plan: LoadPlan, baseline: LoadResult) -> list[tuple[Request, int]]:
    """The requests that the baseline completed, free of their sessions, each with the length of its answer."""
    tokens = {timing.line: timing.output_tokens for timing in baseline.timings if timing.outcome == "completed"}
    requests = {send.request.line: send.request for send in plan.sends if send.request.line in tokens}
    return [(replace(request, session=None, tool_s=0.0), tokens[line]) for line, request in requests.items()]


class _Probing:
    def __init__(self, job: Job, start: Start, probe: Probe) -> None:
        self._job, self._start, self._probe = job, start, probe
        self._deadline_s = max(load.deadline_s for load in job.work.spec.loads)

    def drafting(self, config: SpeculativeConfig, requests: list[Request]) -> Drafting | None:
        """Send the requests all at once at one depth. The size of a batch has no bearing on what is accepted."""
        depth, sends = config[DEPTH], [Send(position, request) for position, request in enumerate(requests)]
        self._probe.deal([config])
        timings = self._send(sends, lambda done: self._start.enter(Phase(f"probing depth {depth}", done, len(sends))))
        steps = self._probe.new_steps()
        if any(step.steady and (step.depth != depth or step.drafted > depth * step.batch) for step in steps):
            raise ProbeFailure(f"the engine did not go to depth {depth}")
        return drafting_of(steps, timings)

    def mixed_steps(
        self, configs: list[SpeculativeConfig], served: list[tuple[Request, int]], batch: int
    ) -> list[Step]:
        """Deal all depths while waves of `batch` requests decode. The longest answers keep a wave full for longest."""
        longest = [request for request, _ in sorted(served, key=lambda each: -each[1])][: max(batch, len(served) // 4)]
        source, depths = itertools.cycle(longest), [config[DEPTH] for config in configs]
        steps, began = list[Step](), time.monotonic()

        def is_done() -> bool:
            steps.extend(self._probe.new_steps())
            return has_enough(steps, depths, time.monotonic() - began)

        def on_progress(done: int) -> None:
            self._start.enter(Phase(f"probing batches of {batch}"))
            if is_done() or batch > done > (1 - FULL_BATCH) * batch:
                raise _WaveOver

        self._probe.deal(configs)
        for _ in range(_MAX_WAVES):
            # A wave that holds a request twice must not hold it in the prefix cache only once.
            wave = [Send(place, next(source), lap=place // len(longest)) for place in range(batch)]
            with contextlib.suppress(_WaveOver):
                self._send(wave, on_progress)
            wait_until_idle(self._start.server.api)
            if is_done():
                break
        return steps

    def _send(self, sends: list[Send], on_progress: Callable[[int], None]) -> list[Timing]:
        server, plan = self._start.server, LoadPlan(sends, len(sends), deadline_s=self._deadline_s)

        def watch(done: int) -> None:
            server.check("while the depth changed")
            on_progress(done)

        # One salt for all, so that each prompt is prefilled only once.
        target, bodies, processes = self._start.target, self._job.bodies, processes_for(plan)
        timings = replay(target, plan, bodies, salt="probe", processes=processes, limits={}, on_progress=watch).timings
        if any(timing.outcome != "completed" for timing in timings):
            server.check_serving("while the depth changed")
        return timings
