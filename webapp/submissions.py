"""A form that is sent twice does its work once, and both requests get the same answer.

Django masks the CSRF token anew for every page, so two requests with the same token and values are one submission.
A view needs no code for this, but must refuse with a status from 400 or an error message: a refusal is not remembered.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from datetime import timedelta
from http import HTTPStatus
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.db import DatabaseError, connection, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.crypto import salted_hmac

from jobs import encryption
from jobs.storage.locks import exclusive
from webapp.models import Submission

logger = logging.getLogger(__name__)

_DOUBLE_CLICK = timedelta(seconds=10)


class SubmitOnce:
    """Stands outside the session's middleware, so that a repeat also gets the cookies that the first answer set."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if request.method != "POST" or request.path.startswith("/api/") or "csrfmiddlewaretoken" not in request.POST:
            return self._get_response(request)
        request.sending = sending = _Sending(request)  # type: ignore[attr-defined]
        with exclusive(f"form-{sending.key[:3]}"):
            with connection.execute_wrapper(sending.notice_writes):
                response = self._get_response(request)
            sending.finish(response)
        return response

    def process_view(self, request: HttpRequest, *_: Any) -> HttpResponse | None:
        sending = getattr(request, "sending", None)
        return sending.earlier_answer() if sending else None


class _Sending:
    """One request of a submission."""

    def __init__(self, request: HttpRequest) -> None:
        self._request, self._browser = request, request.COOKIES.get(settings.CSRF_COOKIE_NAME, "")
        files = [(name, _file_digest(file)) for name, file in request.FILES.items()]
        # An answer can hold a token. It is encrypted with the request itself, which is stored nowhere.
        self._secret = _digest(self._browser, request.get_full_path(), sorted(request.POST.lists()), files)
        self.key = _digest(self._secret)
        self._did_work = bool(files)
        self._older_messages = 0
        self._first_cookies: list[str] | None = None

    def notice_writes(self, execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
        if sql.startswith(("INSERT", "UPDATE", "DELETE")) and "django_session" not in sql:
            self._did_work = True
        return execute(sql, *arguments)

    def earlier_answer(self) -> HttpResponse | None:
        waiting = _waiting_messages(self._request)
        self._older_messages = len(waiting)
        if (first := Submission.recent().filter(key=self.key).first()) is None:
            return None
        answer = json.loads(encryption.decrypt(first.answer, self._secret))
        if answer["page"] and not self._request.user.is_authenticated:
            return None
        self._first_cookies = answer["cookies"]
        for level, text in answer["messages"]:
            if (level, text) not in waiting:
                messages.add_message(self._request, level, text)
        if not first.destination:
            return HttpResponse(answer["page"], status=answer["status"], headers=answer["headers"])
        if timezone.now() - first.at > _DOUBLE_CLICK:
            messages.info(
                self._request, "You had sent this form before. To do the same once more, open the form again."
            )
        return HttpResponseRedirect(answer["headers"]["Location"])

    def finish(self, response: HttpResponse) -> None:
        if self._first_cookies is not None:
            for cookie in self._first_cookies:
                response.cookies.load(cookie)
            return
        said = _waiting_messages(self._request)[self._older_messages :]
        refused = response.status_code >= HTTPStatus.BAD_REQUEST or any(level >= messages.ERROR for level, _ in said)
        if refused or response.streaming or not self._did_work or not self._request.user.is_authenticated:
            return
        try:
            self._remember(response, said)
        except DatabaseError as error:  # as on a full disk; the work is done, and its answer must get out
            logger.warning("A form was carried out, but a repeat of it will not be recognised: %s", error)

    @transaction.atomic
    def _remember(self, response: HttpResponse, said: list[tuple[int, str]]) -> None:
        location = response.get("Location")
        answer = {
            "status": response.status_code,
            "headers": {name: value for name, value in response.items() if name != "Content-Length"},
            "cookies": [cookie.OutputString() for cookie in response.cookies.values()],
            "page": response.text,
            "messages": said if location else [],  # a page has shown its own
        }
        destination = _digest(self._browser, location) if location else ""
        Submission.objects.filter(at__lt=timezone.now() - Submission.KEPT_FOR).delete()
        if destination:
            # A later change on the same page may have undone an earlier one, so sending that again is new work.
            Submission.objects.filter(destination=destination).delete()
        encrypted = encryption.encrypt(json.dumps(answer), self._secret)
        Submission.objects.update_or_create(key=self.key, defaults={"destination": destination, "answer": encrypted})


def _waiting_messages(request: HttpRequest) -> list[tuple[int, str]]:
    """Reads them without marking them as shown."""
    storage: Any = messages.get_messages(request)
    if not storage:
        return []
    used, found = storage.used, [(message.level, str(message)) for message in storage]
    storage.used = used
    return found


def _file_digest(file: Any) -> str:
    digest = hashlib.sha256(ascii(file.name).encode())
    for chunk in file.chunks():
        digest.update(chunk)
    file.seek(0)
    return digest.hexdigest()


def _digest(*parts: Any) -> str:
    return salted_hmac("rollyard.submission", json.dumps(parts), algorithm="sha256").hexdigest()
