"""Short names for configs and numbers, shared by every message and table."""

import json

from tuner.study.results import Gain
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
    words += [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in options.items()]
    return " ".join(words)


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
