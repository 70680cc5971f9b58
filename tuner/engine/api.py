"""Read a vLLM server's small routes."""

import http.client
import json
import urllib.parse
from dataclasses import dataclass
from typing import Any

from tuner.errors import SpectuneError


@dataclass(frozen=True)
class Served:
    models: list[str]
    """The base model first, then LoRA adapters and other names."""
    max_model_len: int | None
    root: str | None
    """The hub id or the folder behind the base model's name."""


@dataclass(frozen=True)
class Api:
    url: str
    api_key: str | None = None

    def get(self, route: str, timeout_s: float = 10) -> str | None:
        """The body, or None for any failure."""
        try:
            status, body = self._request(route, timeout_s)
        except (OSError, http.client.HTTPException):
            return None
        return body if status == 200 else None

    def post(self, route: str, document: dict[str, Any], timeout_s: float) -> Any:
        """The JSON answer, or None for any failure."""
        try:
            status, body = self._request(route, timeout_s, json.dumps(document))
            return json.loads(body) if status == 200 else None
        except (OSError, http.client.HTTPException, ValueError):
            return None

    def served(self) -> Served:
        place = f"{self.url}/v1/models"
        try:
            status, body = self._request("/v1/models", 30)
        except (OSError, http.client.HTTPException) as error:
            raise SpectuneError(f"cannot reach {place} ({error}); check the URL and that the server is up") from None
        if status in (401, 403):
            raise SpectuneError(f"{place} answered {status}; set VLLM_API_KEY to the server's key")
        try:
            cards = sorted(json.loads(body)["data"], key=lambda card: bool(card.get("parent")))
            return Served([str(card["id"]) for card in cards], cards[0].get("max_model_len"), cards[0].get("root"))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SpectuneError(f"{place} answered {status} with no list of models; is this a vLLM server?") from None

    def _request(self, route: str, timeout_s: float, payload: str | None = None) -> tuple[int, str]:
        # Unlike urllib, http.client follows no redirect and no proxy variable, so the key goes to this address alone.
        parts = urllib.parse.urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.netloc, timeout=timeout_s)
        try:
            headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
            headers |= {"Content-Type": "application/json"} if payload else {}
            connection.request("POST" if payload else "GET", parts.path + route, payload, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        finally:
            connection.close()
