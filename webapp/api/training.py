"""Training runs that a client logs."""

from typing import Annotated, Any

from django.core.exceptions import ObjectDoesNotExist
from django.http import HttpRequest
from ninja import Field, Router, Schema, Status

from jobs.kinds.logged import attempts, receiving, silence
from webapp.access import member
from webapp.api.schemas import Problem, RunOut

router = Router()


class OpeningIn(attempts.Opening):
    pass


class DeliveryIn(receiving.Delivery):
    pass


class TrainingOut(RunOut):
    attempt: str = Field(description="What each of this process's later requests must name.")
    resumed: bool
    heartbeat_seconds: float = Field(description="How often to send something, even if there is nothing new.")


class ReceiptOut(Schema):
    status: str


@router.post("trainings", response={201: TrainingOut, 403: Problem, 409: Problem, 422: Problem})
def begin_training(request: HttpRequest, body: OpeningIn) -> Status[Any]:
    """Makes a run for a training in the caller's own process, or resumes one."""
    training = attempts.begin(body, member(request)).training
    training.run.refresh_from_db()
    own = {"resumed": training.attempts.count() > 1, "heartbeat_seconds": silence.heartbeat_seconds()}
    vars(training.run).update(own, attempt=body.attempt)
    return Status(201, training.run)


@router.post(
    "trainings/{int:run_id}/batches", response={200: ReceiptOut, 403: Problem, 409: Problem, 410: Problem, 422: Problem}
)
def send_batches(request: HttpRequest, run_id: Annotated[int, Field(lt=2**63)], body: DeliveryIn) -> Any:
    """Adds values, or ends the run. After a 409 or a 410, the process should send nothing more."""
    try:
        return receiving.receive(run_id, body, member(request))
    except ObjectDoesNotExist:  # not as a 404, which a proxy also sends while Rollyard is away
        return Status(410, {"detail": f"Run {run_id} has been deleted, or this process never began it."})
