"""Short names for configs and numbers, shared by every message and table."""

import json

from tuner.study.configs import SCHEDULE
from tuner.study.results import Gain, Trial
from tuner.study.space import SpeculativeConfig


def config_label(config: SpeculativeConfig | None) -> str:
    if config is None:
        return "baseline"
    options = dict(config)
    words = [options.pop("method")]
    if model := options.pop("model", None):
        words.append(str(model).rstrip("/").rpartition("/")[2])
    words.append(f"k={options.pop('num_speculative_tokens')}")
    if "prompt_lookup_min" in options and "prompt_lookup_max" in options:
        words.append(f"lookup={options.pop('prompt_lookup_min')}-{options.pop('prompt_lookup_max')}")
    if tiers := _tiers_text(options.get(SCHEDULE)):
        words.append(f"schedule={tiers}")
        del options[SCHEDULE]
    words += [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in options.items()]
    return " ".join(words)


def trial_label(trial: Trial) -> str:
    return f"{config_label(trial.speculative_config)}{' (confirmation)' if trial.role == 'confirmation' else ''}"


def _tiers_text(schedule: object) -> str | None:
    """`1-8:5,9+:0`: the depth for each range of batch sizes."""
    if not isinstance(schedule, list) or not all(isinstance(tier, list) and len(tier) == 3 for tier in schedule):
        return None
    ranges = [f"{first}-{last}" for first, last, _ in schedule[:-1]] + [f"{tier[0]}+" for tier in schedule[-1:]]
    return ",".join(f"{batches}:{tier[2]}" for batches, tier in zip(ranges, schedule, strict=True))


def number_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def interval_text(gain: Gain) -> str:
    return "no interval" if gain.low is None or gain.high is None else f"{gain.low:.2f}-{gain.high:.2f}"


def gain_text(gain: Gain) -> str:
    """Reads on into the name of what it is compared with."""
    return f"{gain.ratio:.2f}x ({interval_text(gain)}) as fast as"
