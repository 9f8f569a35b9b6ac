"""Roles, API tokens, cancelled links, failed sign-ins, and the forms that have been sent."""

import hashlib
import secrets
from collections.abc import Collection
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import Group, User
from django.db import models
from django.utils import timezone

from jobs.errors import BadParameters


class Role(models.TextChoices):
    """An administrator is Django's superuser, and a viewer is in the group of that name."""

    VIEWER = "viewer"
    MEMBER = "member"
    ADMINISTRATOR = "administrator"

    @classmethod
    def of(cls, user: User) -> "Role":
        if user.is_superuser:
            return cls.ADMINISTRATOR
        return cls.VIEWER if user.groups.filter(name=cls.VIEWER).exists() else cls.MEMBER

    def includes(self, other: "Role") -> bool:
        return list(Role).index(self) >= list(Role).index(other)

    def give(self, user: User) -> None:
        user.groups.set([Group.objects.get_or_create(name=self)[0]] if self == Role.VIEWER else [])
        user.is_superuser = self == Role.ADMINISTRATOR
        user.save(update_fields=["is_superuser"])


class Scope(models.TextChoices):
    """What a limited token can be allowed. webapp.scopes has the rules."""

    READ = "read", "Read runs, datasets and results"
    LOG = "log", "Log trainings and upload their checkpoints"
    EVALUATE = "evaluate", "Evaluate policies and serve environments"

    @classmethod
    def checked(cls, names: Collection[str]) -> list[str]:
        if not names or not {*names} <= {*cls.values}:
            raise BadParameters({"scopes": f"Choose at least one scope, and only from: {', '.join(cls.values)}."})
        return [name for name in cls.values if name in names]


class ApiToken(models.Model):
    """Only a hash is stored, so a copy of the database holds no token."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="api_tokens")
    digest = models.CharField(max_length=64, unique=True)
    label = models.CharField(max_length=100, blank=True)
    scopes = models.JSONField(null=True)  # None is all that its owner can do
    created_at = models.DateTimeField(auto_now_add=True)

    @classmethod
    def issue(cls, user: User, label: str = "", scopes: Collection[str] | None = None) -> str:
        scopes = None if scopes is None else Scope.checked(scopes)
        token = f"ry_{secrets.token_urlsafe(32)}"
        cls.objects.create(user=user, digest=_digest(token), label=label[:100], scopes=scopes)
        return token

    @classmethod
    def find(cls, token: str) -> "ApiToken | None":
        """The `user` of a limited token is no administrator, whoever owns it. So that object must never be saved."""
        found = cls.objects.select_related("user").filter(digest=_digest(token), user__is_active=True).first()
        if found and found.scopes is not None:
            found.user.is_superuser = False
        return found

    @classmethod
    def owner_of(cls, token: str) -> User | None:
        return found.user if (found := cls.find(token)) else None


class LinkCancellation(models.Model):
    """A sign-in link's code covers how many of these its user has, so each voids all earlier links."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="link_cancellations")
    at = models.DateTimeField(default=timezone.now)


class SignInAttempt(models.Model):
    """Recorded before the password is checked, so that guesses sent at once all count. A right one is deleted."""

    # django-axes does not fit: it has one failure limit for both name and address, and it counts a guess only after
    # the password was checked, so guesses that are sent at once get through.
    WINDOW = timedelta(minutes=15)
    MOST_PER_NAME, MOST_PER_ADDRESS = 10, 50

    name = models.CharField(max_length=64, db_index=True)  # a digest: people type passwords there too
    address = models.CharField(max_length=100, db_index=True)
    at = models.DateTimeField(default=timezone.now)

    @classmethod
    def begin(cls, name: str, address: str) -> "SignInAttempt | None":
        """Records an attempt, or returns None if there have been too many."""
        cls.objects.filter(at__lt=timezone.now() - cls.WINDOW).delete()
        attempt = cls.objects.create(name=_digest(name), address=address[:100])
        if (
            cls.objects.filter(name=attempt.name).count() > cls.MOST_PER_NAME
            or cls.objects.filter(address=attempt.address).count() > cls.MOST_PER_ADDRESS
        ):
            attempt.delete()
            return None
        return attempt


class Submission(models.Model):
    """A form whose work is done, and the answer to give if it arrives again. See webapp.submissions."""

    KEPT_FOR = timedelta(days=1)

    key = models.CharField(max_length=64, unique=True)
    destination = models.CharField(max_length=64, blank=True, db_index=True)  # a digest of the browser and redirect
    answer = models.TextField()  # encrypted
    at = models.DateTimeField(auto_now=True, db_index=True)

    @classmethod
    def recent(cls) -> models.QuerySet["Submission"]:
        return cls.objects.filter(at__gte=timezone.now() - cls.KEPT_FOR)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
