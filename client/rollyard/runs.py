"""Launches a run of any kind, and follows it."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from rollyard import provenance
from rollyard.console import progress_bar, say
from rollyard.dashboard import Dashboard, dashboard, retrying
from rollyard.errors import RunFailed

_POLL_SECONDS = 0.5
_POLLS_BEFORE_SAYING_WHY = 10  # every run is queued for a moment


class Run:
    """A run on the dashboard. `fields` holds all that the API said of it when it was last asked."""

    def __init__(self, site: Dashboard, fields: dict[str, Any]) -> None:
        self._site, self.fields = site, fields

    def __repr__(self) -> str:
        return f"<Run {self.id}, {self.status}: {self.fields['title']}>"

    @property
    def id(self) -> int:
        return self.fields["id"]

    @property
    def url(self) -> str:
        return self._site.link(f"/runs/{self.id}/")

    @property
    def status(self) -> str:
        return self.fields["status"]

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def result(self) -> dict[str, Any]:
        return self.fields["result"]

    def refresh(self) -> "Run":
        self.fields = retrying(partial(self._site.get, f"runs/{self.id}"))
        return self

    def cancel(self) -> "Run":
        self.fields = self._site.post(f"runs/{self.id}/cancel")
        return self

    def wait(self, *, until: threading.Event | None = None) -> "Run":
        """Shows its progress until it ends, or `until` is set. Raises RunFailed if it failed or was cancelled."""
        until, waited, told = until or threading.Event(), 0, ""
        with progress_bar(self.fields["title"], 100, "%") as bar:
            while self.active and not until.wait(_POLL_SECONDS):
                bar.update(round(100 * self.refresh().fields["progress"]) - bar.n)
                reason = self.fields["queued_for"] or " and ".join(self.fields["waiting_for"])
                waited = waited + 1 if reason else 0
                if waited >= _POLLS_BEFORE_SAYING_WHY and reason != told:
                    say(f"Run {self.id} is waiting for {reason}.")
                    told = reason
        for warning in self.fields["warnings"]:
            say(warning)
        if self.status in ("failed", "cancelled"):
            ending = "failed" if self.status == "failed" else "was cancelled"
            raise RunFailed(f"Run {self.id} {ending}: {self.url}\n{self.fields['error'] or ''}".strip())
        return self


def launch(kind: str, /, *, tags: Sequence[str] = (), notes: str = "", **params: Any) -> Run:
    """Queues a run, such as `launch("evaluate", policy="zero", benchmark="metaworld/demo")`, and returns at once."""
    site, body = dashboard(), {"kind": kind, "params": params, **labels(tags, notes)}
    run = Run(site, site.post("runs", body | {"provenance": provenance.capture()}))
    say(f"{run.fields['title']}: {run.url}")
    return run


def labels(tags: Sequence[str], notes: str) -> dict[str, Any]:
    """One tag may be given as plain text."""
    return {"tags": [tags] if isinstance(tags, str) else list(tags), "notes": notes}
