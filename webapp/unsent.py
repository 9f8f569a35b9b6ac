"""What somebody typed into a form that could not be carried out. It is shown, and where that can help, sent again."""

import json
import secrets
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import urlsplit

from django.core.exceptions import BadRequest, SuspiciousOperation
from django.http import HttpRequest, UnreadablePostError
from django.http.multipartparser import MultiPartParserError
from django.utils.functional import SimpleLazyObject
from django.utils.http import url_has_allowed_host_and_scheme

from jobs import encryption
from webapp.forms import KEPT, keep_secret
from webapp.models import SignInAttempt

_IN_SESSION, _REFILLED = "unsent", "refilled"
_MOST_CHARACTERS = 200_000
_SECRET_FIELDS = ("api_key",)
_NOT_TYPED = ("action", "confirmed", "everything", "id", "next", "query", "selected", "token")


@dataclass(frozen=True)
class UnsentForm:
    address: str
    page: str  # that held the form
    values: list[tuple[str, str]]
    lost: list[str]  # passwords and files, which are never kept
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    @classmethod
    def of(cls, request: HttpRequest) -> "UnsentForm":
        try:
            given = [(name, value) for name, values in request.POST.lists() for value in values]
            lost = ["file"] if request.FILES else []
        except (BadRequest, MultiPartParserError, SuspiciousOperation, UnreadablePostError):
            given, lost = [], []  # the page that asks is reporting this very error
        if any("password" in name for name, _ in given):
            lost.append("password")
        values = [
            pair for pair in given if "password" not in pair[0] and pair[0] not in ("csrfmiddlewaretoken", "unsent")
        ]
        return cls(request.get_full_path(), _referring_page(request), values, lost)

    @property
    def typed(self) -> list[tuple[str, str]]:
        return [
            (name.replace("_", " ").replace(".", ": "), value)
            for name, value in self.values
            if value and name not in (*_NOT_TYPED, *_SECRET_FIELDS) and not name.endswith((KEPT, ".seen"))
        ]

    @property
    def action(self) -> str:
        """Which of the form's buttons was pressed."""
        return dict(self.values).get("action", "").replace("_", " ")

    def hidden_fields(self, user_id: int) -> list[tuple[str, str]]:
        return [
            (name + KEPT, keep_secret(value, user_id)) if value and name in _SECRET_FIELDS else (name, value)
            for name, value in sorted(self.values, key=lambda pair: pair[0] in _SECRET_FIELDS)  # a new key wins
        ]


def keep(request: HttpRequest, form: UnsentForm) -> bool:
    """Holds it through the sign-in. Anybody can get here, so it is refused if too large or too frequent."""
    text, address = json.dumps(asdict(form)), request.META.get("REMOTE_ADDR", "")
    if len(text) > _MOST_CHARACTERS or SignInAttempt.begin(f"unsent form from {address}", address) is None:
        return False
    request.session.clear_expired()
    request.session[_IN_SESSION] = request.session.get(_IN_SESSION, {}) | {form.id: encryption.encrypt(text, "unsent")}
    return True


def waiting(request: HttpRequest) -> list[UnsentForm]:
    held: dict[str, Any] = request.session.get(_IN_SESSION, {})
    return [UnsentForm(**json.loads(encryption.decrypt(each, "unsent"))) for each in held.values()]


def forget(request: HttpRequest, form_id: str) -> None:
    if form_id in (held := request.session.get(_IN_SESSION, {})):
        request.session[_IN_SESSION] = {key: each for key, each in held.items() if key != form_id}


def refill(request: HttpRequest, *names: str) -> None:
    """For a refusal that redirects: the next page finds these values in `refilled`."""
    if values := {name: text for name in names if (text := request.POST.get(name))}:
        request.session[_REFILLED] = values


def refused_context(request: HttpRequest) -> dict[str, Any]:
    return {"refilled": SimpleLazyObject(lambda: request.session.pop(_REFILLED, {}))}


def _referring_page(request: HttpRequest) -> str:
    referrer = request.headers.get("Referer", "")
    if not url_has_allowed_host_and_scheme(referrer, {request.headers.get("Host", "")}):
        return "/"
    page = urlsplit(referrer)._replace(scheme="", netloc="").geturl()
    return page if url_has_allowed_host_and_scheme(page, None) else "/"
