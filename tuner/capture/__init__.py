"""Record live traffic as a trace. `Middleware` is for `vllm serve --middleware tuner.capture.Middleware`.

It runs in vLLM's environment, so all here but the proxy needs the standard library alone.
"""

from tuner.capture.middleware import Middleware

__all__ = ["Middleware"]
