"""Tunnels, through which workers reach a policy or an environment that runs in a member's own process."""

import secrets
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.db.models.functions import Now


def new_key() -> str:
    return secrets.token_urlsafe(32)


class Tunnel(models.Model):
    """The member's process dials the web process, which passes messages on: see webapp.tunnels."""

    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    client_key = models.CharField(max_length=64, default=new_key)  # which opens it only together with the owner's token
    worker_key = models.CharField(max_length=64, default=new_key)
    connections = models.PositiveIntegerField(default=1)  # episodes that the process serves at once
    site = models.CharField(max_length=300, blank=True)  # the address of the web process that it has dialled
    connected = models.BooleanField(default=False)
    seen_at = models.DateTimeField(db_default=Now())
    provenance = models.JSONField(default=dict)  # of the code in that process

    @staticmethod
    def is_offline(field: str = "") -> Q:
        """Selects tunnels, or the records whose `field` is one. A web process that dies cannot mark them."""
        prefix, lately = field and f"{field}__", Now() - timedelta(seconds=settings.SILENT_SECONDS)
        return Q(**{f"{prefix}connected": False}) | Q(**{f"{prefix}seen_at__lt": lately})

    @property
    def online(self) -> bool:
        """Asks the database each time."""
        return Tunnel.objects.filter(pk=self.pk).exclude(self.is_offline()).exists()

    def grant(self) -> dict[str, Any]:
        """What the client needs in order to dial it."""
        terms = {"connections": self.connections, "silent_seconds": settings.SILENT_SECONDS}
        return {"id": self.pk, "key": self.client_key, **terms}
