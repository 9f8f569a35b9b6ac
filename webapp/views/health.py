"""What a load balancer or a monitor asks."""

import logging
from http import HTTPStatus

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from jobs.models import Run
from jobs.storage import database, disk

logger = logging.getLogger(__name__)


@login_not_required
@require_safe
def health(request: HttpRequest) -> HttpResponse:
    if fault := _fault():
        return HttpResponse(f"{fault}\n", content_type="text/plain", status=HTTPStatus.SERVICE_UNAVAILABLE)
    return HttpResponse("OK\n", content_type="text/plain")


def _fault() -> str | None:
    """Anybody may ask, so only the log names paths and addresses."""
    if folder := disk.full_folder():
        logger.warning("%s", disk.describe(folder))
        return "The disk is full."
    try:
        Run.objects.exists()
    except database.LOST as error:
        database.reconnect(error)
        return "The database does not answer."
    return None
