"""What each vLLM release offers for speculation. The boundaries were read from the official wheels' source."""

import re
from collections.abc import Collection
from dataclasses import dataclass

Number = tuple[int, int, int]

OLDEST, NEWEST = "0.11", "0.35"


def _number(version: str) -> Number | None:
    found = re.search(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version)
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


@dataclass(frozen=True)
class Span:
    since: str = OLDEST
    until: str | None = None
    """The first release that is outside."""

    def __contains__(self, number: Number) -> bool:
        first, end = _number(self.since), _number(self.until or "")
        return first is not None and first <= number and (end is None or number < end)


@dataclass(frozen=True)
class Clash:
    """A key that a release has, but that some methods cannot use."""

    key: str
    methods: Collection[str]
    span: Span
    why: str


METHOD_SPANS = {
    "ngram": Span(),
    "ngram_gpu": Span("0.18"),
    "suffix": Span("0.11.1"),
    "draft_model": Span("0.15"),
    "eagle": Span(),
    "eagle3": Span(),
    "medusa": Span(until="0.33"),
    "mtp": Span(),
    "dflash": Span("0.20"),
    "dspark": Span("0.25"),
    "dfly": Span("0.35"),
}

KEY_SPANS = {
    "num_speculative_tokens": Span(),
    "num_speculative_tokens_per_batch_size": Span("0.24"),
    "rejection_sample_method": Span("0.18"),
    "enable_adaptive_verification": Span("0.28"),
    "prompt_lookup_min": Span(),
    "prompt_lookup_max": Span(),
    "suffix_decoding_max_tree_depth": Span("0.11.1"),
    "suffix_decoding_max_cached_requests": Span("0.11.1"),
    "suffix_decoding_max_spec_factor": Span("0.11.1"),
    "suffix_decoding_min_token_prob": Span("0.11.1"),
    "suffix_decoding_corpus_tokens": Span("0.34"),
    "model": Span(),
    "subfolder": Span("0.35"),
    "revision": Span(),
    "code_revision": Span(),
    "quantization": Span(),
    "max_model_len": Span(),
    "enforce_eager": Span(),
    "draft_tensor_parallel_size": Span(),
    "draft_decode_context_parallel_size": Span("0.34"),
    "draft_enable_eplb": Span("0.35"),
    "draft_load_config": Span("0.17"),
    "draft_sample_method": Span("0.21"),
    "draft_lm_head_quantization": Span("0.33"),
    "attention_backend": Span("0.21"),
    "moe_backend": Span("0.19"),
    "kv_cache_dtype": Span("0.26"),
    "use_local_argmax_reduction": Span("0.17"),
    "use_heterogeneous_vocab": Span("0.25", "0.34"),
    # 0.34 still parses it, but refuses `true` for the methods that it served.
    "parallel_drafting": Span("0.16", "0.34"),
    "speculative_token_tree": Span(until="0.21"),
    "disable_padded_drafter_batch": Span(until="0.34"),
    "disable_eagle_block_drop": Span("0.30", "0.35"),
    "disable_lookahead_block_hashes": Span("0.33", "0.35"),
    "index_share_for_mtp_iteration": Span("0.29"),
    "dspark_draft_topk": Span("0.28"),
    "xpress_topc": Span("0.33"),
    "speculator_options": Span("0.34"),
}

VALUE_SPANS = {
    "rejection_sample_method": {
        "standard": Span("0.21"),
        "block": Span("0.25"),
        "strict": Span("0.18", "0.21"),
        "probabilistic": Span("0.18", "0.21"),
    },
    "draft_sample_method": {"greedy": Span("0.21"), "probabilistic": Span("0.22"), "gumbel": Span("0.21", "0.22")},
}

_SCHEDULE, _ADAPTIVE = "num_speculative_tokens_per_batch_size", "enable_adaptive_verification"
_FIXED_DEPTH = "its proposer stops the engine when the depth changes"
_OLD_RUNNER = "it runs on the V1 model runner"
_ALWAYS_FULL = "it always drafts the full depth"

IGNORED = (
    Clash("suffix_decoding_max_spec_factor", ["suffix"], Span("0.34"), _ALWAYS_FULL),
    Clash("suffix_decoding_min_token_prob", ["suffix"], Span("0.34"), _ALWAYS_FULL),
    Clash("enforce_eager", METHOD_SPANS, Span("0.34"), "the draft follows the target"),
    Clash("rejection_sample_method", ["suffix", "medusa"], Span("0.18", "0.34"), _OLD_RUNNER),
    Clash("rejection_sample_method", ["ngram", "ngram_gpu"], Span("0.18", "0.32"), _OLD_RUNNER),
)

# These hold where the key is set to anything but its default.
REFUSED = (
    Clash(_SCHEDULE, ["suffix", "medusa"], Span("0.24", "0.34"), _FIXED_DEPTH),
    Clash(_SCHEDULE, ["ngram_gpu"], Span("0.24", "0.32"), _FIXED_DEPTH),
    Clash(_ADAPTIVE, METHOD_SPANS.keys() - {"dspark"}, Span("0.28", "0.30"), "only `dspark` has it"),
    Clash(_ADAPTIVE, ["suffix", "medusa"], Span("0.30", "0.34"), _OLD_RUNNER),
    Clash(_ADAPTIVE, ["dfly"], Span("0.35"), "it verifies whole blocks"),
    Clash("rejection_sample_method", ["dfly"], Span("0.35"), "it needs the standard sampler"),
)

# With speculation on, a request that sets one of these gets HTTP 400.
SAMPLING_SPANS = {"min_p": Span("0.14", "0.35"), "logit_bias": Span("0.14", "0.35"), "min_tokens": Span("0.14", "0.17")}

SUFFIX_NEEDS_ARCTIC = Span("0.11.1", "0.34")
DRAFT_MODEL_NEEDS_TARGET_TP = Span("0.15", "0.34")
PER_REQUEST_ACCEPTANCE = Span("0.29")


@dataclass(frozen=True)
class Release:
    number: Number
    """The row of the table that stands for the engine's version."""
    warning: str | None = None
    is_known: bool = True
    """Whether the engine told its version."""

    @property
    def name(self) -> str:
        major, minor, patch = self.number
        return f"vLLM {major}.{minor}{f'.{patch}' if patch else ''}"

    @property
    def methods(self) -> tuple[str, ...]:
        return self._within(METHOD_SPANS)

    @property
    def keys(self) -> tuple[str, ...]:
        return self._within(KEY_SPANS)

    @property
    def has_schedule(self) -> bool:
        """Some methods still refuse one; `options.refusal` knows which."""
        return _SCHEDULE in self.keys

    @property
    def schedulable(self) -> tuple[str, ...]:
        """The methods that are known to take a depth schedule."""
        if not (self.has_schedule and self.is_known):
            return ()
        clashes = [each for each in REFUSED if each.key == _SCHEDULE and self.number in each.span]
        return tuple(method for method in self.methods if not any(method in each.methods for each in clashes))

    @property
    def refused_sampling_fields(self) -> tuple[str, ...]:
        return self._within(SAMPLING_SPANS)

    def _within(self, spans: dict[str, Span]) -> tuple[str, ...]:
        return tuple(name for name, span in spans.items() if self.number in span)


def release_of(version: str | None) -> Release:
    oldest, newest = _number(OLDEST), _number(NEWEST)
    assert oldest and newest
    number = _number(version or "")
    risk = "so a candidate may fail at start"
    # A build from a checkout without tags calls itself 0.1.dev123.
    if version is None or number is None or (number <= (0, 1, 0) and "dev" in version):
        warning = f"The engine's vLLM version is unknown; it is treated as {NEWEST}, {risk}."
        return Release(newest, warning, is_known=False)
    known = f"spectune knows ({OLDEST} to {NEWEST})"
    if number[:2] > newest[:2]:
        return Release(newest, f"vLLM {version} is newer than {known}; it is treated as {NEWEST}, {risk}.")
    if number < oldest:
        return Release(oldest, f"vLLM {version} is older than {known}; it is treated as {OLDEST}, {risk}.")
    if re.search(r"\.dev\d", version):
        return Release(number, f"vLLM {version} is a build between releases, whose options may differ, {risk}.")
    return Release(number)
