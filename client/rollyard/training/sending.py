"""Sends a spool to the dashboard. Each request may be repeated, by this process or by a later one."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rollyard.console import progress_bar, say
from rollyard.dashboard import Dashboard
from rollyard.errors import RollyardError, Unreachable
from rollyard.training import uploads
from rollyard.training.spool import Snapshot, Spool

_MAY_PASS = (401, 404, 408, 429)  # a token can be replaced, and a proxy answers the others while Rollyard is away


class Unwanted(RollyardError):
    """The run was cancelled or deleted, or another process has resumed it. Nothing more can be sent."""


class Sender:
    def __init__(self, site: Dashboard, spool: Spool, *, late: bool = False) -> None:
        """`late` says that the spool's own process is gone."""
        self.site, self.spool, self._late = site, spool, late

    @property
    def url(self) -> str | None:
        run_id = self.spool.opening.run_id
        return None if run_id is None else self.site.link(f"/runs/{run_id}/")

    def open(self, *, late: bool) -> dict[str, Any]:
        opening = self.spool.opening
        answer = self._post("trainings", opening.body | {"age": max(0, time.time() - opening.started), "late": late})
        self.spool.note_run(answer["id"])
        return answer

    def send(self, batches: list[dict[str, Any]]) -> None:
        """Without batches, this is a heartbeat."""
        body = {"attempt": self.spool.opening.body["attempt"], "batches": batches, "late": self._late}
        self._post(f"trainings/{self.spool.opening.run_id}/batches", body)

    def send_oldest(self) -> None:
        try:
            self.send(self.spool.oldest_batches())
        except FileNotFoundError as error:
            say(f"Some logged values are lost, because {error.filename} was deleted before it was sent.")
        self.spool.drop_oldest()

    def send_all_batches(self) -> None:
        if self.spool.opening.run_id is None:
            self.open(late=True)
        while self.spool.has_batches:
            self.send_oldest()

    def upload(self, snapshot: Snapshot, warn: Callable[[str], None], progress: uploads.Progress) -> None:
        """Takes the snapshot out of the spool, unless it raises. Then it is worth calling again."""
        settings, run_id = dict(snapshot.settings), self.spool.opening.run_id
        own = {name: settings.pop(name) for name in ("key", "step", "saved_as") if name in settings}
        what = f"The checkpoint {snapshot.name} of step {own['step']:,}"
        assert run_id is not None
        self.send([])  # a process that has lost its run must add no checkpoint to it
        settings = self._accepted(settings, warn)

        def upload() -> None:
            stored = uploads.upload_checkpoint(self.site, run_id, snapshot.path, progress=progress, **own, **settings)
            for warning in stored["warnings"]:
                warn(warning)

        if refusal := _refusal_of(upload):
            warn(f"{what} was not uploaded. {refusal} {self.spool.set_aside(snapshot)}")
        else:
            self.spool.drop(snapshot)

    def _accepted(self, settings: dict[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
        """Leaves out what the dashboard refuses, since the weights matter more, and then their recipe."""
        only_recipe = {"recipe": settings["recipe"], "validate_on": []}
        if refusal := _refusal_of(partial(uploads.check_checkpoint, self.site, **only_recipe)):
            warn(f"Checkpoints are stored without their recipe, and are not evaluated. {refusal}")
            return {}
        if refusal := _refusal_of(partial(uploads.check_checkpoint, self.site, **settings)):
            warn(f"Checkpoints are stored, but are not validated. {refusal}")
            return only_recipe
        return settings

    def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        try:
            return self.site.post(route, body)
        except RollyardError as error:
            if error.status in (409, 410):
                raise Unwanted(str(error), error.status) from None
            raise


def _refusal_of(request: Callable[[], None]) -> str | None:
    try:
        request()
    except RollyardError as error:
        if isinstance(error, Unreachable) or error.status in _MAY_PASS:
            raise
        return str(error)
    return None


class UploadBar:
    def __init__(self, name: str) -> None:
        self._bar = progress_bar(f"Uploading {name}", None, "B")

    def show(self, sent: int, total: int) -> None:
        self._bar.total = total
        self._bar.update(sent - self._bar.n)

    def __enter__(self) -> "UploadBar":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
