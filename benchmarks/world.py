"""A simulated deployment whose true best config is known. Its cost is not the formula of the guided search.

A step is bound by memory or by compute, whichever is slower, and its tokens are padded. Prefills stall the batch,
requests queue when the KV cache is full, and an open loop that the server cannot follow builds a backlog.
"""

import numpy as np

from benchmarks.world_text import DEPTHS, Drafter, Traffic, log_uniform
from tuner.engine.probe import Step
from tuner.engine.probe_scheduler import BLOCK_STEPS
from tuner.search.budget import REQUEST_SETS
from tuner.search.guided.depths import Drafting, batch_of, depth_figures, has_enough, sample_size, with_no_drafts
from tuner.study.latency import statistics
from tuner.study.metrics import Metrics, Timing
from tuner.study.results import LoadResult
from tuner.study.space import DEPTH, SCHEDULE, config_key

REQUESTS = 120
LOADS = ("typical", "peak", "capacity")
START_S = 120
# Each load has requests for the search, and others for each round of the confirmation.
_SLICES = 1 + REQUEST_SETS
METHODS = ["ngram", "draft_model", "eagle3", "mtp", "medusa", "dflash"]
PROBEABLE = METHODS[:4]
# What it takes to send a wave of requests, and to see it off.
_WAVE_S = 0.6


class World:
    def __init__(self, seed, drift, rough=False):
        """A `rough` world has a cliff where CUDA graphs end, a cost that jumps with depth, and often no probe."""
        self.random = random = np.random.default_rng(seed)
        self.seed, self.drift = seed, drift
        self.traffic = Traffic.draw(random, _SLICES * len(LOADS) * REQUESTS)
        methods = random.choice(METHODS, 3, replace=False, p=[0.3, 0.2, 0.26, 0.08, 0.08, 0.08])
        self.drafters = {str(method): Drafter.draw(random, method, self.traffic) for method in methods}
        self.step_s, self.knee = log_uniform(random, 0.008, 0.05), log_uniform(random, 60, 400)
        self.sharpness, self.read_s = random.uniform(2, 6), self.step_s * log_uniform(random, 0.001, 0.008)
        self.streams = int(log_uniform(random, 16, 128))
        self.request_tokens = (self.traffic.prompt_tokens + self.traffic.output_tokens / 2).mean()
        self.kv_tokens = int(self.request_tokens * self.streams * log_uniform(random, 0.9, 6))
        self.slowdown, self.inert = 1.0, False
        self.has_offline, self.has_schedule = random.random() < 0.85, random.random() < 0.5
        self._chunks = {}
        self.cliff, self.jumps, self.probeable = (np.inf, 1.0), np.ones(DEPTHS[-1] + 1), PROBEABLE
        if rough:
            extra = np.random.default_rng([seed, 1])
            self.cliff = log_uniform(extra, 16, 512), extra.uniform(1.1, 1.5)
            self.jumps[1:] = np.exp(abs(extra.normal(0, 0.05, DEPTHS[-1])))
            self.probeable = [method for method in PROBEABLE if extra.random() < 0.65]
        self.loads = {"capacity": {"concurrency": self.streams}}
        most = self.truth(None, "capacity").requests_per_s
        typical = {"concurrency": int(log_uniform(random, 1, 12))}
        if random.random() < 0.5:
            typical = {"rate": most * random.uniform(0.05, 0.4)}
        self.loads = {"typical": typical, "peak": {"rate": most * random.uniform(0.45, 0.8)}} | self.loads

    @property
    def configs(self):
        return [{"method": method, DEPTH: depth} for method in self.drafters for depth in DEPTHS]

    def truth(self, config, load, itl=False):
        """Over the whole trace, with no drift."""
        everything = np.arange(len(self.traffic.segment))
        return self._serve(config, load, everything, np.random.default_rng(self.seed), 1.0, itl)[0]

    def start(self, trial):
        """Start a server, and give its speed."""
        speed, trial.duration_s = self.random.lognormal(0, self.drift), START_S
        if trial.speculative_config is None:
            trial.server.anchor_step_ms = 1000 * self.step_s * speed * self.random.lognormal(0, 0.003)
        if trial.role == "baseline" and self.has_offline:
            lookups = [config for config in self.configs if config["method"] == "ngram"]
            for load in LOADS:
                chunks = {config_key(c): self.chunks("ngram", c[DEPTH])[_slice(load, 0)] for c in lookups}
                trial.offline[load] = {key: float(each[each > 0].mean()) for key, each in chunks.items()}
        return speed

    def measure(self, trial, load, speed, round_number=0):
        lines = _slice(load, (trial.role == "confirmation") + round_number)
        metrics, *rows = self._serve(trial.speculative_config, load, lines, self.random, speed, True)
        return LoadResult(metrics, {}, [_timing(n, *row) for n, row in enumerate(zip(lines, *rows, strict=True))])

    def probe(self, configs, baseline, main_load, speed):
        """What the depth probe would find, and the seconds that it would take."""
        method, sample = configs[0]["method"], _slice(main_load, 0)[: sample_size(REQUESTS)]
        drafter, depths = self.drafters[method], [config[DEPTH] for config in with_no_drafts(configs, baseline)]
        drafter, speed = None if self.inert else drafter, speed * self.slowdown
        prefill_s = self.traffic.prompt_tokens.mean() * self.step_s / self.knee / 2
        drafting, seconds, figures = {0: Drafting()}, len(sample) * prefill_s, []
        for config in configs:
            chunks = self.chunks(method, depth := config[DEPTH])[sample]
            drafting[depth] = Drafting(float(chunks[chunks > 0].mean()), depth)
            batches = np.count_nonzero(chunks, axis=0)
            seconds += _WAVE_S + self._step_s(drafter, depth * bool(drafter), batches[batches > 0]).sum()
        room = self.kv_tokens * (1 - (drafter.kv_share if drafter else 0)) / self.request_tokens
        for load in LOADS:
            metrics, steps, dealt_s = baseline.loads[load].metrics, [], 0.0
            batch = max(1, min(batch_of(metrics, drafting.values()), int(room)))
            while not has_enough(steps, depths, dealt_s):
                for depth in depths:
                    usual_s = self._step_s(drafter, depth * bool(drafter), batch) * speed
                    times = usual_s * self.random.lognormal(0, 0.03, BLOCK_STEPS)
                    steps += [Step(depth, True, batch, 0, depth * batch, 0, 1000 * each) for each in times[1:]]
                    dealt_s += times.sum()
            # A wave is full until three in ten of its answers have ended.
            wave_steps = np.percentile(self.traffic.output_tokens, 30) / drafting[depths[-1]].tokens_per_step
            seconds += dealt_s + batch * prefill_s + _WAVE_S * len(steps) / wave_steps
            figures += depth_figures(load, steps, {each: drafting[each] for each in depths}, metrics.chunk_gap_p50_ms)
        return figures, float(seconds)

    def chunks(self, method, depth):
        key = (method, depth) if depth and not self.inert else None
        if key not in self._chunks:
            plain = np.arange(self.traffic.output_tokens.max() - 1) < self.traffic.output_tokens[:, None] - 1
            self._chunks[key] = self.drafters[method].chunks(self.traffic, depth) if key else plain.astype(int)
        return self._chunks[key]

    def _step_s(self, drafter, depth, batch):
        padded = np.ceil(batch * (depth + 1) / 8) * 8
        bounds = np.array([self.step_s + self.read_s * batch, self.step_s * padded / self.knee])
        seconds = (bounds**self.sharpness).sum(axis=0) ** (1 / self.sharpness)
        seconds = seconds * self.jumps[depth] * np.where(batch * (depth + 1) > self.cliff[0], self.cliff[1], 1)
        if drafter:
            # A schedule's depth 0 still runs the drafter's first pass.
            passes = drafter.fixed_cost + drafter.position_cost * max(depth, 1)
            seconds = seconds + self.step_s * passes * (1 + batch / self.knee)
        return seconds

    def _settle(self, drafter, depth, load, steps, prefill_s, room):
        """The running batch, the requests a second that it completes, and its step time."""
        batches = np.geomspace(0.01, max(1.0, min(room, load.get("concurrency", 256))), 400)
        step_s = self._step_s(drafter, depth, np.maximum(batches, 1))
        rates = batches / (steps * step_s + prefill_s * np.maximum(batches, 1))
        place = np.argmax(rates >= load["rate"]) if load.get("rate", np.inf) <= rates.max() else -1
        return batches[place], rates[place], step_s[place]

    def _serve(self, config, name, rows, random, speed, itl):
        load, drafter = self.loads[name], self.drafters[config["method"]] if config and not self.inert else None
        speed *= self.slowdown if config else 1
        kv_tokens = int(self.kv_tokens * (1 - (drafter.kv_share if drafter else 0)))
        prefill_s = self.traffic.prompt_tokens[rows] * self.step_s / self.knee / 2
        prefill_s *= 1 + (drafter.position_cost if drafter else 0)
        for _, last, depth in (config or {}).get(SCHEDULE) or [(1, np.inf, config[DEPTH] if drafter else 0)]:
            chunks = self.chunks(drafter and drafter.method, depth)[rows]
            steps = np.count_nonzero(chunks, axis=1)
            scaled = {"rate": load["rate"] * speed} if "rate" in load else load
            room = kv_tokens / (self.request_tokens + depth)
            batch, rate, step_s = self._settle(drafter, depth, scaled, steps.mean() + 1, prefill_s.mean(), room)
            if batch <= last:
                break
        if "rate" in load:
            backlog = max(0.0, 1 / rate - 1 / scaled["rate"]) * REQUESTS
            wait_s = backlog * np.linspace(0, 1, len(rows))
        else:
            wait_s = (load["concurrency"] - batch) / rate
        stalls = max(batch - 1, 0) / (steps.mean() + 1)
        gaps = step_s * random.lognormal(0, 0.03, chunks.shape)
        gaps += random.poisson(stalls, chunks.shape) * prefill_s[random.integers(len(rows), size=chunks.shape)]
        gaps *= (chunks > 0) * speed * random.lognormal(0, 0.02, len(rows))[:, None]
        ttft = (wait_s + prefill_s + step_s) * speed
        decode, tokens = gaps.sum(axis=1), self.traffic.output_tokens[rows]
        per_s = (
            load["concurrency"] / (ttft + decode).mean() if "concurrency" in load else min(load["rate"], rate / speed)
        )
        samples = {"e2e": (ttft + decode, None), "tpot": (decode / (tokens - 1), None)}
        if itl:
            sizes = chunks[chunks > 0]
            samples["itl"] = (gaps[chunks > 0] / sizes, sizes.astype(float))
            samples["chunk_gap"] = (gaps[chunks > 0], None)
        metrics = {
            f"{latency}_{statistic}_ms": 1000 * value
            for latency, sample in samples.items()
            for statistic, value in statistics(*sample).items()
        }
        metrics |= {"requests_per_s": per_s, "output_tokens_per_s": per_s * tokens.mean(), "kv_cache_tokens": kv_tokens}
        metrics |= {"concurrency": load.get("concurrency"), "mean_in_flight": per_s * (ttft + decode).mean()}
        metrics = {name: value and float(value) for name, value in metrics.items()}
        return Metrics(**metrics), ttft, decode, tokens, gaps, chunks, steps


def _slice(load, part):
    return np.arange(REQUESTS) + REQUESTS * (_SLICES * LOADS.index(load) + part)


def _timing(position, line, ttft, decode, tokens, gaps, chunks, steps):
    pairs = np.stack([gaps[:steps], chunks[:steps]], axis=1).astype("<f4").tobytes()
    end = ttft + decode
    return Timing(position, line, "completed", 0, 0, 0, end, ttft, end, None, tokens, decode / (tokens - 1), pairs)
