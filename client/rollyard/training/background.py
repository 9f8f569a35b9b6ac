"""The threads behind a training's run: one writes the spool, one sends it, and one uploads checkpoints.

The training only appends to a queue, so neither a slow disk nor a slow dashboard holds it up.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from rollyard import console
from rollyard.dashboard import Dashboard
from rollyard.errors import RollyardError, Unreachable
from rollyard.training.protocol import MAX_ERROR, MAX_WARNING, storable
from rollyard.training.sending import Sender, Unwanted, UploadBar
from rollyard.training.spool import Spool
from rollyard.training.sync import send_earlier_attempts, sync_own

PATIENCE_SECONDS = 5.0  # with a dashboard that has just failed, or after SIGTERM
SILENCE_SECONDS = 20.0  # with one that only takes long to answer
_WRITE_SECONDS, _SEND_SECONDS, _ALIVE_SECONDS, _POLL_SECONDS = 0.2, 2.0, 30.0, 0.01
_BATCH_VALUES = 2000
_MOST_MESSAGES = 20


def say(text: str) -> None:
    with suppress(OSError, ValueError):  # a full or closed stderr must not end the logging, and cannot be told of
        console.say(text)


class Background:
    def __init__(self, site: Dashboard, spool: Spool) -> None:
        self.spool, self.sender = spool, Sender(site, spool)
        self.rows: deque[dict[str, Any]] = deque()
        self.stopped = False  # it takes nothing more
        self._messages: deque[tuple[str, bool]] = deque()  # with whether the run's page shows it too
        self._topics: set[str] = set()
        self._outcome: dict[str, Any] = {}
        self._end: dict[str, Any] | None = None
        self._end_is_spooled = self._hurried = self._init_has_returned = self._synced = False
        self._refusal: RollyardError | None = None  # of the opening, for `init` to raise
        self._failure: Exception | None = None  # of the latest request
        self._upload_failing_since: float | None = None
        self._upload_progress = (0, 0)
        self._began = time.monotonic()
        self._asked_at = 0.0  # when the latest request that succeeded was sent
        self._heartbeat_seconds = _SEND_SECONDS

    def start(self) -> None:
        """Waits briefly for the dashboard. Raises RollyardError if that refuses the run."""
        for work in (self._keep_writing, self._keep_sending, self._keep_uploading):
            threading.Thread(target=work, name=f"rollyard{work.__name__}", daemon=True).start()
        try:
            self._wait(lambda: bool(self._asked_at or self._failure), 2 * PATIENCE_SECONDS)
        except BaseException:
            self._stop()
            raise
        self._init_has_returned = True
        if self._refusal:
            self._stop()
            raise self._refusal
        if not (self._asked_at or self._failure or self.stopped):
            say(f"{self.sender.site.url} has not answered yet. What is logged is kept until it does.")

    def complain(self, topic: str, message: str) -> None:
        """Once for each topic, on stderr and on the run's page."""
        self._tell(topic, message, on_page=True)

    def note(self, topic: str, message: str) -> None:
        """Once for each topic, on stderr."""
        self._tell(topic, message, on_page=False)

    @property
    def is_heard(self) -> bool:
        return bool(self._asked_at) and self._failure is None and self._upload_failing_since is None

    def confirm(self) -> bool:
        """Whether the dashboard answers just now, and the run is still this process's."""
        since, self._hurried = time.monotonic(), True
        self._wait(lambda: self._asked_at > since)
        self._hurried = False
        return self._asked_at > since and not self.stopped

    def finish(self, error: str, *, quickly: bool) -> None:
        """Ends the run, as failed if there is an `error`. It takes no lock, since a signal handler calls it."""
        self._hurried = True
        # If Ctrl-C or SIGTERM breaks off the wait for uploads, this is called again, and the first outcome holds.
        first_call, status = not self._outcome, "failed" if error else "succeeded"
        self._outcome = self._outcome or {"status": status, "error": storable(error, MAX_ERROR)}
        answers = self._wait_for_uploads() if first_call and not quickly else True
        end = self._end = self._end or self._outcome | {"seconds": time.monotonic() - self._began}
        self._wait(lambda: self._end_is_spooled, PATIENCE_SECONDS if quickly else SILENCE_SECONDS)
        if answers:
            self._wait(lambda: not self.spool.has_batches, PATIENCE_SECONDS if quickly else None)
        if self.stopped:
            return
        if self._end_is_spooled and not (self.spool.has_batches or self.spool.snapshots):
            self._stop()
            say(f"The run has {end['status']}: {self.sender.url}")
            return
        self.stopped, whole, partly = True, self.spool.survives, self.spool.on_disk
        self.spool.leave()
        if partly:
            say(f"The rest is kept in {self.spool.folder}. `python -m rollyard sync` or the next `init` sends it.")
        if not whole:
            say(f"{'Some of what' if partly else 'What'} is not sent yet is lost: {self.spool.disk_error}")

    def _wait_for_uploads(self) -> bool:
        def done_or_stuck() -> bool:
            if self.spool.snapshots and self._upload_progress[1]:
                bars[:] = bars or [shown.enter_context(UploadBar("checkpoints"))]
                bars[0].show(*self._upload_progress)
            failing = self._upload_failing_since
            stuck = failing is not None and time.monotonic() - max(failing, began) > PATIENCE_SECONDS
            return stuck or (self._synced and not self.spool.snapshots)

        began, bars = time.monotonic(), list[UploadBar]()
        with ExitStack() as shown:
            return self._wait(done_or_stuck)

    def _wait(self, done: Callable[[], bool], seconds: float | None = None) -> bool:
        """For `seconds`, or else for as long as the dashboard keeps answering."""
        began = time.monotonic()
        while not (done() or self.stopped):
            patience = seconds or (PATIENCE_SECONDS if self._failure else SILENCE_SECONDS)
            if time.monotonic() - (began if seconds else max(began, self._asked_at)) > patience:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _pause(self, seconds: float, wanted: Callable[[], object]) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until and not (self.stopped or wanted()):
            time.sleep(0.05)

    def _tell(self, topic: str, message: str, *, on_page: bool) -> None:
        if topic not in self._topics and len(self._topics) < _MOST_MESSAGES:
            self._topics.add(topic)
            self._messages.append((message, on_page))

    def warn(self, message: str) -> None:
        """As `complain`, for what must be told however much else has been."""
        if message not in self._topics:
            self._topics.add(message)
            self._messages.append((message, True))

    def _stop(self) -> None:
        for notice in self.spool.discard():
            say(notice)
        self.stopped = True

    def _give_up(self, error: Unwanted) -> None:
        if not self.stopped and "unwanted" not in self._topics:
            self._topics.add("unwanted")
            say(f"{error} The training goes on, and logs nothing more.")
            self._stop()

    def _keep_writing(self) -> None:
        alive_at, told = time.monotonic(), False
        while not (self.stopped or self._end_is_spooled):
            self._pause(_WRITE_SECONDS, lambda: self._end)
            end = self._end  # read first, so that all that was logged before it is written before it
            self._write_queued()
            if end:
                self.spool.append({"end": end})
            if end or time.monotonic() - alive_at > _ALIVE_SECONDS:
                alive_at = time.monotonic()
                self.spool.note_alive()
            if self.spool.disk_error and not (told or self.stopped):
                advice = "What is logged is kept in memory until it is sent. ROLLYARD_SPOOL names another folder."
                say(f"Cannot write to the spool: {self.spool.disk_error}. {advice}")
                told = True
            self._end_is_spooled = bool(end)

    def _write_queued(self) -> None:
        rows, count = [], 0
        for left in reversed(range(len(self.rows))):
            rows.append(self.rows.popleft())
            if (count := count + len(rows[-1]["values"])) >= _BATCH_VALUES or not left:
                if not self.spool.append({"rows": rows}):
                    self.warn("Some values were dropped, because neither the dashboard nor the spool's disk took them.")
                rows, count = [], 0
        while self._messages and not self.stopped:
            message, on_page = self._messages.popleft()
            say(message)
            if on_page:
                self.spool.append({"warnings": [storable(message, MAX_WARNING)]})

    def _keep_sending(self) -> None:
        while not self.stopped:
            asked = time.monotonic()
            try:
                self._send_something()
            except Unwanted as error:
                self._give_up(error)
            except (RollyardError, OSError, ValueError) as error:  # the last is a proxy's page in place of JSON
                self._note_failure(error)
                self._pause(0.25, lambda: False)
                self._pause(self._heartbeat_seconds, lambda: self._hurried)
            else:
                if self._failure and self._asked_at:
                    say("The dashboard answers again.")
                self._asked_at, self._failure = asked, None
                if not self.spool.has_backlog:
                    self._pause(min(_SEND_SECONDS, self._heartbeat_seconds), self._is_urgent)
                    self._pause(
                        self._heartbeat_seconds - _SEND_SECONDS, lambda: self.spool.has_batches or self._hurried
                    )

    def _is_urgent(self) -> bool:
        return self._hurried and (self.spool.has_batches or time.monotonic() - self._asked_at > 0.25)

    def _send_something(self) -> None:
        if self.spool.opening.run_id is None:
            send_earlier_attempts(self.sender.site, self.spool.opening)
            answer = self.sender.open(late=self._init_has_returned)
            self._heartbeat_seconds = answer["heartbeat_seconds"]
            say(f"{'Resuming' if answer['resumed'] else 'Logging'} {answer['params']['name']}: {self.sender.url}")
        elif self.spool.has_batches:
            self.sender.send_oldest()
        else:
            self.sender.send([])

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, RollyardError) and not (isinstance(error, Unreachable) or self._init_has_returned):
            self._refusal = self._refusal or error
        elif not self.stopped and getattr(error, "status", None) != getattr(self._failure, "status", 0):
            say(f"{error} What is logged is kept, and sent as soon as that works.")
        self._failure = error

    def _keep_uploading(self) -> None:
        while not self.stopped:
            self._pause(_ALIVE_SECONDS, self._can_upload)
            try:
                if self._can_upload() and not self.stopped:
                    self._upload_something()
                    self._upload_failing_since = None
            except Unwanted as error:
                self._give_up(error)
            except (RollyardError, OSError, ValueError) as error:
                if self._upload_failing_since is None and not (self._failure or self.stopped):
                    say(f"{error} The upload is tried again.")
                self._upload_failing_since = self._upload_failing_since or time.monotonic()
                self._pause(1, lambda: False)
                self._pause(min(60, time.monotonic() - self._upload_failing_since), lambda: self._hurried)

    def _can_upload(self) -> bool:
        return bool(self._asked_at and not self._failure and (self.spool.snapshots or not self._synced))

    def _upload_something(self) -> None:
        if self.spool.snapshots:
            self.sender.upload(self.spool.snapshots[0], self.warn, self._note_upload_progress)
            return
        try:
            sync_own(self.sender.site)
        finally:
            self._synced = True

    def _note_upload_progress(self, sent: int, total: int) -> None:
        if self.stopped:
            raise Unreachable("The run has finished.")  # which leaves the snapshot to whoever has the spool now
        self._upload_progress = (sent, total)
