"""API tokens. Only a hash is stored, so a copy of the database lets nobody in."""

import hashlib
import secrets

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models


class ApiToken(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="api_tokens")
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Token {self.pk}"

    @classmethod
    def issue(cls, user: User) -> str:
        token = f"ry_{secrets.token_urlsafe(32)}"
        cls.objects.create(user=user, digest=_digest(token))
        return token

    @classmethod
    def owner_of(cls, token: str) -> User | None:
        return User.objects.filter(api_tokens__digest=_digest(token), is_active=True).first()


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
