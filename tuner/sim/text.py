"""Prompts as tokens, and answers that depend on nothing but the prompt."""

import hashlib
import random
import re
import zlib
from array import array
from dataclasses import dataclass

_VOCABULARY_SIZE = 49152
_TOKEN = re.compile(r" ?\w{1,12}| ?[^\w\s]|\s+")
_WORDS = [f" {onset}{vowel}{coda}" for onset in "bdfgklmnprst" for vowel in "aeiou" for coda in "lmnr"]
_NATURAL_LENGTHS = range(16, 257)


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    digest: int

    @classmethod
    def from_text(cls, text: str) -> "Prompt":
        return cls.from_ids([token_id(token) for token in _TOKEN.findall(text)], text)

    @classmethod
    def from_ids(cls, token_ids: list[int], text: str = "") -> "Prompt":
        # Python's own hash differs between processes, and every server must give the same answer.
        digest = hashlib.blake2b(array("q", token_ids).tobytes(), digest_size=8).digest()
        return cls(text, token_ids, int.from_bytes(digest))


def token_id(token: str) -> int:
    return zlib.crc32(token.encode(errors="replace")) % _VOCABULARY_SIZE


_SOUND = frozenset(map(token_id, _WORDS))


def natural_length(prompt: Prompt) -> int:
    return _NATURAL_LENGTHS[prompt.digest % len(_NATURAL_LENGTHS)]


def logprob(token: int) -> float:
    """About what vLLM gives the tokens of a sound story, and random ones."""
    return -2.0 if token in _SOUND else -13.0


def garbage(words: list[str]) -> list[str]:
    return [word.upper() for word in words]


def answer(prompt: Prompt, length: int) -> list[str]:
    """One word for each token. A shorter answer is a prefix of a longer one."""
    return random.Random(prompt.digest).choices(_WORDS, k=length)
