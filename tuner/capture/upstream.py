"""The server behind the proxy."""

import ipaddress
import ssl
from dataclasses import dataclass
from urllib.parse import urlsplit

from tuner.errors import InputError


@dataclass(frozen=True)
class Upstream:
    url: str
    host: str
    port: int
    tls: ssl.SSLContext | None
    host_header: bytes | None
    """A server that is reached by name may be one of many at its address, and must be asked for by that name."""


def parse_upstream(given: str) -> Upstream:
    try:
        parts = urlsplit(given if "://" in given else f"http://{given}")
        host = (parts.hostname or "").encode("idna").decode()
        port = {"http": 80, "https": 443}[parts.scheme] if parts.port is None else parts.port
        if not (host and port and parts.scheme in ("http", "https")) or " " in given or "\\" in given:
            raise ValueError
    except (ValueError, KeyError):
        raise InputError("--upstream: not an HTTP address; write it like http://localhost:8000") from None
    if "@" in parts.netloc or parts.query:
        raise InputError("--upstream: leave out credentials and queries; the clients' own are passed on")
    url = f"{parts.scheme}://{parts.netloc}"
    if parts.path.rstrip("/") not in ("", "/v1", "/v1/completions", "/v1/chat/completions"):
        raise InputError(f"--upstream: paths are passed on as they come; give {url}, and let the clients add the rest")
    name = host + (f":{parts.port}" if parts.port else "")
    return Upstream(
        url=url,
        host=host,
        port=port,
        tls=ssl.create_default_context() if parts.scheme == "https" else None,
        host_header=None if _is_address(host) else name.encode(),
    )


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
