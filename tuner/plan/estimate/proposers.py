"""What a speculative config makes each version of vLLM do."""

import re
from dataclasses import dataclass

from tuner.study.space import SpeculativeConfig

_V2_IS_DEFAULT = (0, 32)
_V2_ONLY = (0, 35)


@dataclass(frozen=True)
class Ngram:
    shortest: int
    longest: int
    v2: bool
    """Model Runner V2 takes the latest match and fills a short draft with the last token. V1 takes the earliest."""


@dataclass(frozen=True)
class Suffix:
    longest: int
    corpus_tokens: int

    @property
    def own_history(self) -> Ngram:
        """Within one request, suffix drafts just as ngram does."""
        return Ngram(1, self.longest, v2=True)


Proposer = Ngram | Suffix


@dataclass(frozen=True)
class Build:
    version: str
    v2: bool
    v2_only: bool
    """With V1 went Arctic Inference's `suffix`, which drafts by other rules than the built-in one."""


NEWEST = Build("0.35.0", v2=True, v2_only=True)


def build_of(version: str) -> Build | None:
    """What this version runs by default, or None if it is not a version."""
    if not (found := re.match(r"v?(\d{1,4})\.(\d{1,4})(?!\d)", version)):
        return None
    release = int(found[1]), int(found[2])
    # V2 needs Triton. A CPU build may lack it, as the demo's does, and then falls back to V1.
    v2 = release >= (_V2_ONLY if "cpu" in version else _V2_IS_DEFAULT)
    return Build(version, v2, v2_only=release >= _V2_ONLY)


def proposer_of(config: SpeculativeConfig, build: Build) -> tuple[Proposer, int] | None:
    """The proposer and its depth, or None if it cannot be replayed."""
    depth = config.get("num_speculative_tokens")
    if config.get("method") in ("ngram", "ngram_gpu") and depth:
        shortest, longest = config.get("prompt_lookup_min"), config.get("prompt_lookup_max")
        return Ngram(shortest or longest or 5, longest or shortest or 5, build.v2), depth
    if config.get("method") == "suffix" and build.v2_only:
        longest = config.get("suffix_decoding_max_tree_depth", 24)
        remembers = longest >= 2 and config.get("suffix_decoding_max_cached_requests") != 0
        corpus_tokens = config.get("suffix_decoding_corpus_tokens", 2**20) if remembers else 0
        return Suffix(longest, corpus_tokens), depth or min(8, longest)
    return None
