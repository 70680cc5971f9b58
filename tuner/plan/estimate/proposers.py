"""What a speculative config makes each version of vLLM do."""

import re
from dataclasses import dataclass

from tuner.study.space import SpeculativeConfig

NEWEST_VERSION = "0.35.0"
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


def release_of(version: str) -> tuple[int, int] | None:
    found = re.match(r"v?(\d{1,4})\.(\d{1,4})(?!\d)", version.strip())
    return (int(found[1]), int(found[2])) if found else None


def uses_v2(version: str | None) -> bool:
    """V2 needs Triton. Where V1 still exists, a CPU build falls back to it."""
    release = release_of(version or "") or _V2_ONLY
    return release >= _V2_ONLY or (release >= _V2_IS_DEFAULT and "cpu" not in (version or "").lower())


def proposer_of(config: SpeculativeConfig, version: str | None) -> tuple[Proposer, int] | None:
    """The proposer and its depth, or None if it cannot be replayed. An unknown version counts as the newest."""
    depth = config.get("num_speculative_tokens")
    if config.get("method") in ("ngram", "ngram_gpu") and depth:
        shortest, longest = config.get("prompt_lookup_min"), config.get("prompt_lookup_max")
        return Ngram(shortest or longest or 5, longest or shortest or 5, uses_v2(version)), depth
    # Before it was built in, `suffix` was Arctic Inference's suffix tree, which drafts by other rules.
    if config.get("method") == "suffix" and (release_of(version or "") or _V2_ONLY) >= _V2_ONLY:
        longest = config.get("suffix_decoding_max_tree_depth", 24)
        remembers = longest >= 2 and config.get("suffix_decoding_max_cached_requests") != 0
        corpus_tokens = config.get("suffix_decoding_corpus_tokens", 2**20) if remembers else 0
        return Suffix(longest, corpus_tokens), depth or min(8, longest)
    return None
