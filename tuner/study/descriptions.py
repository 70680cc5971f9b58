"""One line for each key of the study file, which editors show beside it. By section, then key."""

DESCRIPTIONS = {
    "StudySpec": {
        "name": "Identifies the study in the database. Letters, digits, `.`, `_` and `-`.",
        "model": "The target: a hub id, or a folder.",
        "engine": "How to start vLLM, the same in every trial.",
        "trace": "The traffic to replay: a path, or a mapping with `path`.",
        "loads": "The loads of each trial. Default: low, medium and peak from the trace, and a closed loop.",
        "search_space": "The configs to try: a list of entries, the path of a file with one, or a named space.",
        "objective": "What to improve.",
        "constraints": "The limits that a config must meet.",
        "strategy": "How to pick the next config.",
        "budget": "When to stop.",
        "seed": "For the search, Poisson arrivals, the replica's sessions and the interval.",
        "start_from": "A finished study whose best configs are measured first. `spectune retune` sets it.",
        "show_text": "Keep a sample of whole answers, and show them in the leaderboard's race.",
    },
    "Engine": {
        "command": "Any program that behaves like `vllm`, without `serve`.",
        "args": "The deployment's own flags. Host, port and speculative config are spectune's to set.",
        "env": "Added to the engine's environment.",
        "gpus": "GPUs for a trial; 0 runs on the CPU. Default: the product of the parallel sizes in `args`.",
        "accelerator": "Ray's name for the GPU type, such as H100.",
        "start_timeout_s": "Seconds until /health must answer. Downloads do not count.",
    },
    "TraceSource": {
        "path": "The trace, relative to the study file.",
        "replicas": "How many replicas served the trace. One replica's share of its sessions is replayed.",
    },
    "Load": {
        "name": "How the objective, constraints and results refer to this load.",
        "concurrency": "A closed loop: this many streams, each sending when its last request has ended.",
        "speed": "An open loop at the recorded arrival times; 2.0 is twice as fast.",
        "rate": "An open loop of Poisson arrivals, this many a second.",
        "requests": "At most this many requests.",
        "duration_s": "For how many seconds the load sends.",
        "drain_s": "How much longer answers may take. Default: `duration_s`, at least 60.",
        "start_s": "With `speed`: where in the trace to begin, in seconds from its first request.",
    },
    "Objective": {
        "metric": "A latency to lower, or a rate to raise.",
        "load": "The load at which it counts. Default: the middle one.",
        "weights": "Instead of `load`: several loads, each with its weight.",
        "min_gain": "A share: 0.02 is 2%. A smaller gain gives `leave_off`.",
    },
    "Constraint": {
        "metric": "The metric to limit.",
        "load": "The load at which the limit holds. Default: all.",
        "min": "The lowest value allowed.",
        "max": "The highest value allowed.",
        "min_vs_baseline": "The lowest ratio of candidate to baseline allowed.",
        "max_vs_baseline": "The highest ratio of candidate to baseline allowed.",
    },
    "Budget": {
        "starts": "Server starts, with the baseline's, failed ones and two for the confirmation.",
        "minutes": "No trial starts if one of average length would pass this.",
    },
}
