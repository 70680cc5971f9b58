"""How speculative configs relate to each other."""

from tuner.study.space import SpeculativeConfig, config_key

DEPTH = "num_speculative_tokens"
SCHEDULE = "num_speculative_tokens_per_batch_size"
WINDOW = ("prompt_lookup_min", "prompt_lookup_max")

LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")
# One pass drafts every position, so a shallower draft is not the start of a deeper one.
BLOCK_METHODS = ("dflash", "dspark", "dfly")


def drafter_of(config: SpeculativeConfig | None) -> str:
    """The method and its weights."""
    return config_key({key: value for key, value in (config or {}).items() if key in ("method", "model", "subfolder")})


def variant_of(config: SpeculativeConfig | None, *also_free: str) -> str:
    """The same for configs that differ only in depth."""
    return config_key({key: value for key, value in (config or {}).items() if key not in (DEPTH, *also_free)})
