"""The code that made a run."""

from typing import Annotated

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from ninja import Field, Router

from jobs.catalog import provenance
from jobs.models import Run

router = Router()


@router.get("runs/{int:run_id}/provenance", response=provenance.ByRole)
def get_provenance(request: HttpRequest, run_id: Annotated[int, Field(ge=0, lt=2**63)]) -> provenance.ByRole:
    """Each list has an entry for each distinct state of that code, the oldest first."""
    return provenance.ByRole.of(provenance.of_run(get_object_or_404(Run, pk=run_id)))
