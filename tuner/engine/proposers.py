"""What vLLM's speculative methods and their options mean. versions.py says which release has which."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from tuner.engine.versions import VALUE_SPANS

METHODS = {
    "ngram": "Copies what followed the same tokens earlier in the request. Needs no weights.",
    "ngram_gpu": "The ngram search, on the GPU.",
    "suffix": "Copies from the request and from earlier answers. Needs no weights.",
    "draft_model": "A small model with the target's vocabulary.",
    "eagle": "An EAGLE head that was trained for the target.",
    "eagle3": "An EAGLE-3 head that was trained for the target.",
    "medusa": "Medusa heads that were trained for the target.",
    "mtp": "The target's own multi-token prediction layers, or an assistant named in `model`.",
    "dflash": "A block drafter that was trained for the target; one pass drafts the whole depth.",
    "dspark": "A block drafter with a confidence head, inside the target or named in `model`.",
    "dfly": "The block drafter inside `hy_v4` targets.",
}
NGRAMS = frozenset({"ngram", "ngram_gpu"})
NEED_A_MODEL = frozenset({"draft_model", "eagle", "eagle3", "medusa", "dflash"})
WITH_WEIGHTS = NEED_A_MODEL | {"mtp", "dspark", "dfly"}
# Medusa's heads have no attention, and always take the likeliest token.
_DECODERS = WITH_WEIGHTS - {"medusa"}
_EAGLES = frozenset({"eagle", "eagle3", "mtp"})

DEFAULT_LOOKUP = 5
MAX_DFLY_DEPTH = 16

NEVER_METHODS = {
    "mlp_speculator": "`mlp_speculator` starts on no vLLM since 0.11, which cannot load its model; use `eagle3`",
    "extract_hidden_states": "`extract_hidden_states` exports hidden states and drafts nothing; remove the entry",
}
LOSSY = {"fly": "accepts drafts that the model would reject", "synthetic": "accepts drafts by chance"}
NEVER_KEYS = {
    "tensor_parallel_size": "vLLM refuses this key; write `draft_tensor_parallel_size`",
    "disable_by_batch_size": "no vLLM since 0.11 acts on it; use `num_speculative_tokens_per_batch_size`",
    "prefill_context_kv_only": "it turns drafting off, for a prefill node; remove it",
}


@dataclass(frozen=True)
class Kind:
    type: Any
    expected: str


@dataclass(frozen=True)
class Option:
    kind: Kind
    methods: Collection[str]
    description: str
    default: Any = None
    """The value that does what leaving the key out does, on releases without the key too."""


def _in_order(tiers: list[list[int]]) -> list[list[int]]:
    covered = 0
    for first, last, _ in sorted(tiers):
        if not covered < first <= last or (covered == 0 and first != 1):
            raise ValueError
        covered = last
    return tiers


def _one_of(key: str) -> Kind:
    return Kind(Literal[*VALUE_SPANS[key]], f"one of {', '.join(VALUE_SPANS[key])}")


_Whole = Annotated[int, Field(ge=0, lt=2**31)]
_Count = Annotated[int, Field(ge=1)]
_Text = Annotated[str, Field(min_length=1)]
_Tier = Annotated[list[_Whole], Field(min_length=3, max_length=3)]

COUNT = Kind(_Count, "a whole number of at least 1")
_WHOLE = Kind(_Whole, "a whole number of at least 0")
_FLAG = Kind(bool, "true or false")
_NAME = Kind(_Text | None, "text")
_MAPPING = Kind(dict[str, Any] | None, "a mapping, written as `{value: {key: ...}}`")
_SCHEDULE = Kind(
    Annotated[list[_Tier], Field(min_length=1), AfterValidator(_in_order)] | None,
    "`[first, last, depth]` ranges that start at 1 and do not overlap, such as `{value: [[1, 8, 4], [9, 64, 0]]}`",
)

OPTIONS = {
    "num_speculative_tokens": Option(COUNT, METHODS, "The depth: how many tokens each step drafts."),
    "num_speculative_tokens_per_batch_size": Option(
        _SCHEDULE, METHODS, "The depth by number of running requests, as `[first, last, depth]` ranges."
    ),
    "rejection_sample_method": Option(
        _one_of("rejection_sample_method"), METHODS, "How the target verifies a draft.", "standard"
    ),
    "enable_adaptive_verification": Option(
        _FLAG, WITH_WEIGHTS | {"suffix"}, "Verify only the confident part of a draft. Needs full CUDA graphs.", False
    ),
    "prompt_lookup_min": Option(COUNT, NGRAMS, "The shortest match. Default: `prompt_lookup_max`, or 5."),
    "prompt_lookup_max": Option(COUNT, NGRAMS, "The longest match. Default: `prompt_lookup_min`, or 5."),
    "suffix_decoding_max_tree_depth": Option(COUNT, ["suffix"], "The longest match."),
    "suffix_decoding_max_cached_requests": Option(_WHOLE, ["suffix"], "Answers to remember; 0 remembers none."),
    "suffix_decoding_max_spec_factor": Option(
        Kind(Annotated[float, Field(ge=0)], "a number of at least 0"), ["suffix"], "Tokens drafted per token matched."
    ),
    "suffix_decoding_min_token_prob": Option(
        Kind(Annotated[float, Field(ge=0, le=1)], "a number from 0 to 1"), ["suffix"], "Draft no less likely token."
    ),
    "suffix_decoding_corpus_tokens": Option(_WHOLE, ["suffix"], "Tokens of earlier answers to remember."),
    "model": Option(Kind(_Text, "a hub id or a folder"), WITH_WEIGHTS, "The draft's weights: a hub id or a folder."),
    "subfolder": Option(Kind(_Text, "text"), WITH_WEIGHTS, "The draft's folder in the target, instead of `model`."),
    "revision": Option(_NAME, WITH_WEIGHTS, "The branch, tag or commit of the draft's weights."),
    "code_revision": Option(_NAME, WITH_WEIGHTS, "The branch, tag or commit of the draft's remote code."),
    "quantization": Option(_NAME, WITH_WEIGHTS, "How the draft's weights are quantized."),
    "max_model_len": Option(COUNT, WITH_WEIGHTS, "The draft's context length."),
    "enforce_eager": Option(_FLAG, _DECODERS, "Run the draft without CUDA graphs."),
    "draft_tensor_parallel_size": Option(COUNT, WITH_WEIGHTS, "1, or the target's tensor parallel size."),
    "draft_decode_context_parallel_size": Option(COUNT, _DECODERS, "1, or the target's decode context parallel size."),
    "draft_enable_eplb": Option(_FLAG, _DECODERS, "Balance the draft's experts when the target's are.", True),
    "draft_load_config": Option(_MAPPING, WITH_WEIGHTS, "vLLM's load config, for the draft alone."),
    "draft_sample_method": Option(
        _one_of("draft_sample_method"), _DECODERS, "How the draft picks its tokens above temperature 0.", "greedy"
    ),
    "draft_lm_head_quantization": Option(
        Kind(Literal["fp8", "nvfp4"] | None, "fp8 or nvfp4"), _EAGLES | {"dspark"}, "Quantize the draft's output layer."
    ),
    "attention_backend": Option(_NAME, _DECODERS, "The draft's attention backend."),
    "moe_backend": Option(_NAME, _DECODERS, "The draft's mixture-of-experts backend."),
    "kv_cache_dtype": Option(_NAME, _DECODERS, "The data type of the draft's KV cache."),
    "use_local_argmax_reduction": Option(_FLAG, _DECODERS, "Send less between GPUs for greedy drafts.", False),
    "use_heterogeneous_vocab": Option(_FLAG, ["draft_model"], "Map a draft's vocabulary to the target's.", False),
    "parallel_drafting": Option(
        _FLAG, ["eagle", "eagle3", "draft_model"], "Draft in one pass; the draft must be trained for it.", False
    ),
    "speculative_token_tree": Option(_NAME, _EAGLES, "The tree of tokens to draft, in place of a chain."),
    "disable_padded_drafter_batch": Option(_FLAG, _DECODERS, "Do not pad the draft's batch.", False),
    "disable_eagle_block_drop": Option(_FLAG, _DECODERS, "Reuse the last block of a cached prefix.", False),
    "disable_lookahead_block_hashes": Option(_FLAG, _DECODERS, "Hash prefix blocks without the next tokens.", False),
    "index_share_for_mtp_iteration": Option(
        Kind(bool | None, "true or false"), ["mtp"], "Reuse the first step's sparse attention indices."
    ),
    "dspark_draft_topk": Option(
        Kind(_Count | None, COUNT.expected), ["dspark"], "Candidates that a Qwen3 DSpark draft rescores."
    ),
    "xpress_topc": Option(
        Kind(_Whole | None, _WHOLE.expected), ["dflash"], "Candidates that an XPress draft scores; 0 scores all."
    ),
    "speculator_options": Option(_MAPPING, [], "Options of a plugin's method."),
}
