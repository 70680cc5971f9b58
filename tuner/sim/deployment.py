"""What one server runs: its flags and settings, and the limits that follow from both."""

from dataclasses import dataclass

from tuner.sim.flags import Flags
from tuner.sim.settings import Settings
from tuner.sim.speculation import Speculation, resolve

DEFAULT_MAX_MODEL_LEN = 32768


@dataclass(frozen=True)
class Deployment:
    flags: Flags
    settings: Settings
    speculation: Speculation | None
    kv_tokens: int
    max_model_len: int


def deploy(flags: Flags, settings: Settings) -> Deployment:
    max_model_len = flags.max_model_len or DEFAULT_MAX_MODEL_LEN
    if flags.speculative_config is None:
        if flags.per_request_spec_decode_metrics != "none":
            raise ValueError(
                "--per-request-spec-decode-metrics requires speculative decoding "
                "to be enabled (via --speculative-config)."
            )
        return Deployment(flags, settings, None, settings.kv_tokens, max_model_len)
    speculation = resolve(flags.speculative_config, settings.drafters)
    drafter = speculation.drafter
    kv_tokens = round(settings.kv_tokens * (1 - drafter.kv_share))
    return Deployment(
        flags, settings, speculation, kv_tokens, min(max_model_len, drafter.max_model_len or max_model_len)
    )
