"""Announces each run that has ended to ROLLYARD_WEBHOOK_URL, at least once if that answers within the hour."""

import hashlib
import hmac
import json
import logging
import urllib.request
from datetime import timedelta
from http.client import HTTPException

from django.conf import settings
from django.utils import timezone

from jobs.models import Run

logger = logging.getLogger(__name__)

_TRY_AGAIN_AFTER, _GIVE_UP_AFTER = timedelta(minutes=1), timedelta(hours=1)


def announce_due() -> None:
    if not settings.WEBHOOK_URL:
        return
    now = timezone.now()
    due = Run.objects.filter(announce_at__lte=now, finished_at__gt=now - _GIVE_UP_AFTER)
    for run in due.order_by("finished_at")[:20]:
        ours = Run.objects.filter(pk=run.pk, announce_at=now + _TRY_AGAIN_AFTER)
        if not due.filter(pk=run.pk).update(announce_at=now + _TRY_AGAIN_AFTER):
            continue  # another worker has taken it
        try:
            _post(run)
        except (OSError, HTTPException, ValueError) as error:
            logger.warning("The webhook did not take run %s (%s). It will be tried again.", run.pk, error)
            return
        ours.update(announce_at=None)


def _post(run: Run) -> None:
    fields = {name: getattr(run, name) for name in ("id", "kind", "title", "status", "result")}
    more = {"error": run.error or None, "url": f"{settings.PUBLIC_URL}/runs/{run.pk}/"}
    body, headers = json.dumps(fields | more).encode(), {"Content-Type": "application/json"}
    if settings.WEBHOOK_SECRET:
        signature = hmac.new(settings.WEBHOOK_SECRET.encode(), body, hashlib.sha256).hexdigest()
        headers["X-Rollyard-Signature"] = f"sha256={signature}"
    urllib.request.urlopen(urllib.request.Request(settings.WEBHOOK_URL, body, headers), timeout=10).close()
