"""Refuse a search space that vLLM would refuse, or that would change the model's answers."""

from typing import Any

from tuner.errors import resembles, suggest
from tuner.study.document import PlacedError
from tuner.study.space import Branch

_NEED_A_MODEL = ("draft_model", "eagle", "eagle3", "medusa", "mlp_speculator", "dflash")
_METHODS = ("ngram", "ngram_gpu", "suffix", *_NEED_A_MODEL, "mtp", "dspark", "dfly")
_COUNTS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size")
# Other keys pass through to vLLM, unless they look like a slip for one of these.
_KEYS = (*_COUNTS, "model", "subfolder", "revision", "quantization", "num_speculative_tokens_per_batch_size")
_LOSSY = {"fly": "accepts drafts that the model would reject", "synthetic": "accepts drafts by chance"}


def check_branch(branch: Branch) -> None:
    def refuse(key: str, message: str) -> PlacedError:
        return PlacedError(("search_space", branch.entry, key), message)

    method, options = branch.method, branch.options
    if method not in _METHODS and not method.endswith("_mtp"):
        raise refuse("method", f"unknown method `{method}`; {suggest(method, _METHODS)}")
    for key, values in options.items():
        if key not in _KEYS and resembles(key, _KEYS):
            raise refuse(key, f"unknown key `{key}`; {suggest(key, _KEYS)}")
        for value in values:
            if problem := _problem(key, value):
                raise refuse(key, problem)
    if "num_speculative_tokens" not in options:
        raise refuse("num_speculative_tokens", "missing; add a number, a list or a range such as `{min: 1, max: 8}`")
    if method in _NEED_A_MODEL and not {"model", "subfolder"} & set(options):
        raise refuse("model", f"missing; `{method}` needs the hub id or folder of its draft weights")


def _problem(key: str, value: Any) -> str | None:
    if key in _COUNTS and (type(value) is not int or value < 1):
        baseline = " (the baseline is always measured)" if key == "num_speculative_tokens" and value == 0 else ""
        return f"must be a whole number of at least 1, not `{value!r}`{baseline}"
    if key == "model" and not (isinstance(value, str) and value):
        return "must be a hub id or a folder"
    if key == "rejection_sample_method" and str(value) in _LOSSY:
        return f"`{value}` {_LOSSY[value]}, so the answers change; remove it"
    return None
