"""People's names, and the sessions, links and tokens that let them in."""

import unicodedata
from collections import defaultdict
from typing import Any

from django.contrib.auth import HASH_SESSION_KEY, SESSION_KEY
from django.contrib.auth.models import User
from django.contrib.auth.tokens import PasswordResetTokenGenerator
from django.contrib.sessions.models import Session
from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from jobs.errors import BadParameters
from jobs.storage.locks import exclusive
from webapp.models import LinkCancellation, Role


class SignInLinks(PasswordResetTokenGenerator):
    """A link's code covers the member's last sign-in, so it works once."""

    key_salt = "rollyard.sign-in-link"

    def _make_hash_value(self, user: Any, timestamp: int) -> str:
        cancelled = "." * user.link_cancellations.count()
        return f"{user.pk}{user.password}{user.last_login}{timestamp}{cancelled}"  # Django's own drops microseconds


def folded(name: str) -> str:
    """Equal for names that differ only in case, or in the width or composition of their letters."""
    return User.normalize_username(unicodedata.normalize("NFKC", name.strip()).casefold())


def namesakes(name: str) -> list[User]:
    """The accounts with this name. There are several only if they differ just by case, and none matches exactly."""
    alike = [user for user in User.objects.order_by("pk") if folded(user.username) == folded(name)]
    return [user for user in alike if user.username == User.normalize_username(name.strip())] or alike


def add(name: str, role: str) -> User:
    """The new account has no password."""
    name = User.normalize_username(name.strip())
    try:
        User._meta.get_field("username").clean(name, None)
    except ValidationError as error:
        raise BadParameters({"user": " ".join(error.messages)}) from error
    with exclusive("people"), transaction.atomic():
        if taken := namesakes(name):
            raise BadParameters({"user": f"There is already somebody named '{taken[0].username}'."})
        Role(role).give(user := User.objects.create_user(name))
    return user


def sessions_by_user() -> dict[int, list[str]]:
    """The keys of the sessions that still work."""
    hashes = {str(user.pk): user.get_session_auth_hash() for user in User.objects.all()}
    found = defaultdict(list)
    for session in Session.objects.filter(expire_date__gt=timezone.now()).iterator():
        held = session.get_decoded()
        if held.get(SESSION_KEY) in hashes and held.get(HASH_SESSION_KEY) == hashes[held[SESSION_KEY]]:
            found[int(held[SESSION_KEY])].append(session.session_key)
    return dict(found)


def end_sessions(user: User, *, but: str | None = None) -> None:
    Session.objects.filter(pk__in=[key for key in sessions_by_user().get(user.pk, []) if key != but]).delete()


def cancel_links(*users: User) -> None:
    LinkCancellation.objects.bulk_create(LinkCancellation(user=user) for user in users)


@transaction.atomic
def give_role(user: User, role: Role) -> None:
    if user.is_superuser and role != Role.ADMINISTRATOR:  # an administrator could have made a link for anybody
        cancel_links(*User.objects.all())
    role.give(user)


@transaction.atomic
def suspend(user: User) -> None:
    User.objects.filter(pk=user.pk).update(is_active=False)
    _shut_out(user)
    if user.is_superuser:  # an administrator could have made a link for anybody
        cancel_links(*User.objects.all())


@transaction.atomic
def restore(user: User) -> None:
    """Nothing from before or during the suspension works again."""
    if User.objects.filter(pk=user.pk, is_active=False).update(is_active=True):
        _shut_out(user)


def require_active(user: User) -> User:
    if not user.is_active:
        raise BadParameters({"user": f"{user.username} is suspended. Restore the account on the Access page first."})
    return user


def _shut_out(user: User) -> None:
    end_sessions(user)
    cancel_links(user)
    user.api_tokens.all().delete()
