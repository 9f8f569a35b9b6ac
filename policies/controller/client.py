"""Asks feature servers: several share the load, and one that is down is skipped."""

import json
import logging
import os
import random
import time
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

import numpy as np

from policies.base import PolicyUnusable
from policies.controller.features import KEY_VARIABLE, Features, FeatureSpec, pack_frame, unpack_bfloat16
from rollyard import api_keys

logger = logging.getLogger(__name__)

_BACK_OFF_SECONDS = 30.0  # before a server that failed is preferred again


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """A redirect could lead the key to a host that nobody allowed."""


class FeatureClient:
    def __init__(self, urls: Sequence[str], spec: FeatureSpec, adapter: str = "", timeout: float = 120.0) -> None:
        """`adapter` is the digest of the one that the servers must have loaded."""
        self._urls = random.sample(list(urls), len(urls))  # so that workers do not all begin with the same
        self._wanted, self._timeout = spec.model_dump() | {"adapter": adapter}, timeout
        self._failed_at: dict[str, float] = {}
        self._checked: set[str] = set()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)

    def ask(self, frame: np.ndarray, name: str) -> Features:
        body, causes = json.dumps({"frame": pack_frame(frame), "name": name}).encode(), []
        self._urls.append(self._urls.pop(0))
        for url in sorted(self._urls, key=lambda each: self._failed_at.get(each, 0) > time.time() - _BACK_OFF_SECONDS):
            try:
                self._check(url)
                reply = self._fetch(f"{url}/feat", body)
                base = unpack_bfloat16(reply["base"]) if "base" in reply else None
                features = Features(unpack_bfloat16(reply["feat"]), base, int(reply.get("tokens", 1)))
                if not np.isfinite(features.feat).all():
                    raise ValueError("its feature holds NaN or infinity")
            except (OSError, HTTPException, ValueError, TypeError, KeyError) as error:
                said = error.read(500).decode(errors="replace") if isinstance(error, HTTPError) else ""
                causes.append(f"{url}: {error} {said}".strip())
                logger.warning("The feature server failed at %s", causes[-1])
                self._failed_at[url] = time.time()
                self._checked.discard(url)
            else:
                return features
        raise PolicyUnusable(f"No feature server gave an answer. {'; '.join(causes)}")

    def _check(self, url: str) -> None:
        """A server that does not describe itself is taken on trust."""
        if url in self._checked:
            return
        try:
            theirs = dict(self._fetch(f"{url}/info"))
        except HTTPError as error:
            if error.code not in (404, 405, 501):
                raise
            theirs = self._wanted
        for name, value in self._wanted.items():
            if theirs.get(name) != value:
                raise PolicyUnusable(f"The server at {url} has {name} {theirs.get(name)!r}, and not {value!r}.")
        self._checked.add(url)

    def _fetch(self, url: str, body: bytes | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE):
            headers[api_keys.HEADER] = api_keys.SCHEME + key
        with self._opener.open(urllib.request.Request(url, body, headers), timeout=self._timeout) as reply:
            return json.load(reply)
