"""What the built-in masks match.

Each takes linear time: a repeat is either bounded, or can start only where its run of characters does.
"""

import re
from collections.abc import Iterator


class Pattern:
    """Where it has a group named `value`, that alone is masked."""

    def __init__(self, expression: str, *signs: str) -> None:
        """Every match holds one of the `signs`, which are much quicker to look for."""
        self._compiled, self._signs = re.compile(expression), signs
        self._group = self._compiled.groupindex.get("value", 0)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        if not self._signs or any(sign in text for sign in self._signs):
            for found in self._compiled.finditer(text):
                yield found.span(self._group)


def _start(characters: str) -> str:
    r"""Where a run of these characters starts. In JSON or code, that is after a `\n`, not at its `n`."""
    return rf"(?:(?<=\\[nrt])|(?<![{characters}])(?!(?<=\\)[nrt]))"


def _prefixed(rest: str, *prefixes: str) -> Pattern:
    return Pattern(f"{_start(_ALNUM)}(?:{'|'.join(prefixes)}){rest}", *prefixes)


# Not \w: Chinese and Japanese put no space before an address or a number.
_ALNUM = "A-Za-z0-9"
_LETTERS = _ALNUM + "\u00c0-\u024f\u0370-\u052f"
_TOKEN = _ALNUM + r"_\-"
_LOCAL = _LETTERS + r"_.%+\-"
_BASE64 = _ALNUM + r"+/_\-"
_NOT_VALUE = r"\s\"'\\,;&()\[\]"

CREDENTIALS = [
    Pattern(
        r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?:[\w\s+/=:,.\\]|-(?!--))*(?:-----END [A-Z ]{0,50}-----)?"
    ),
    Pattern(_start(_TOKEN) + rf"eyJ[{_TOKEN}]{{8,}}\.[{_TOKEN}]{{8,}}\.[{_TOKEN}]*", "eyJ"),
    _prefixed(f"[{_TOKEN}]{{16,}}", "sk-", "sk_live_", "sk_test_", "rk_live_", "nvapi-", "AIza"),
    _prefixed(f"[{_TOKEN}]{{16,}}", "github_pat_", "glpat-", "xoxa-", "xoxb-", "xoxp-"),
    _prefixed(f"[{_ALNUM}]{{20,}}", "hf_", "ghp_", "gho_", "ghs_", "ghu_", "ghr_", "gsk_", "npm_"),
    _prefixed("[A-Z0-9]{16}", "AKIA", "ASIA"),
    Pattern(
        rf"(?:Bearer|bearer|Authorization: Basic) (?![A-Za-z_\-]{{1,24}}(?![{_BASE64}]))"
        rf"(?P<value>[{_BASE64}.~]{{11,}}[{_BASE64}]=*)",
        "earer ",
        "Basic ",
    ),
    Pattern(r"://[^\s:/@\"'\\]{0,128}:(?P<value>[^\s/@\"'\\]{1,256})@"),
]

OPTIONAL = {
    "key": [
        Pattern(
            r"(?i:api[_ -]?key|(?:secret|access|private)[_ -]?key|secret|token|passw(?:or)?d)"
            r"\\?[\"']?[ \t]{0,4}(?::|=| is )[ \t]{0,4}"
            # A quoted value, or a bare one with a digit: `token = next_token` is code.
            rf"(?:\\?[\"']|(?=[^{_NOT_VALUE}]{{0,64}}\d))(?P<value>[^{_NOT_VALUE}]{{6,}})"
        ),
        Pattern(_start(_ALNUM) + rf"(?=[A-Za-z]{{0,31}}\d)(?=\d{{0,31}}[A-Za-z])[{_ALNUM}]{{32,}}"),
    ],
    "email": [
        Pattern(
            _start(_LOCAL) + rf"[{_LOCAL}]+(?:@|%40)(?:[{_LETTERS}\-]{{1,63}}\.){{1,8}}(?!\d)[{_LETTERS}]{{2,24}}",
            "@",
            "%40",
        )
    ],
    "phone": [
        # International, North American, and national with a leading zero. A bare run of digits could be anything.
        Pattern(
            rf"(?=[+(\d]){_start(_ALNUM + '_+')}(?<!\d[.\-])"
            r"(?:\+[1-9](?:[ .\-]?(?:\(\d{1,4}\)[ .\-]?)?\d){6,14}"
            r"|(?:1[ .\-]?)?(?:\(\d{3}\)[ .\-]?|\d{3}[ .\-])\d{3}[ .\-]\d{4}"
            r"|(?:\(0[1-9]\d{0,3}\) ?|0[1-9]\d{0,3}[ /\-])\d{3,4}[ \-]?\d{3,4}|0[1-9](?:[ .]\d\d){4})(?!\d|[.\-]\d)"
        )
    ],
}
