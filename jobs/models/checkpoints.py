"""Checkpoints, and the servers that stand in for them."""

import socket
from functools import cached_property
from typing import Any, Literal, get_args

from django.db import models
from pydantic import BaseModel

from jobs import encryption
from jobs.errors import RunFailed
from jobs.models.datasets import Dataset
from jobs.models.records import Record
from jobs.models.runs import Run
from policies.checkpoint import CheckpointInfo
from policies.controller.info import ControllerInfo
from policies.correction.info import CorrectionInfo
from rollyard.policy.external import ExternalInfo
from rollyard.policy.mapping import ObservationMapping


class ServerAddress(BaseModel):
    url: str
    protocol: str
    layout: str | None


class ServerInfo(BaseModel):
    """A registered server has no files, so this is stored only in the database."""

    backend: Literal["server"] = "server"
    config: ServerAddress
    mapping: ObservationMapping | None = None
    key_parameter: str | None = None
    connections: int | None = None
    varying_metadata: str | None = None
    specs: None = None
    lineage: dict[str, Any] = {}


class ClientInfo(BaseModel):
    """One version of a policy that runs in a member's own process. Rollyard has neither its code nor its weights."""

    backend: Literal["client"] = "client"
    name: str  # which all its versions share
    weights: str | None = None  # a hash, by which a later evaluation says that it is of this version
    cameras: list[str] | None = None  # None is all of the benchmark's
    history: int | None = None
    image_size: int | None = None
    specs: None = None
    metrics: dict[str, float] = {}
    lineage: dict[str, Any] = {}


class Uploader(BaseModel):
    name: str
    administrator: bool  # and with all of that role's rights, which a limited token does not have


class RecipeInfo(ExternalInfo):
    """A checkpoint that a recipe serves."""

    file: str | None = None  # its name under weights/, if it is one file and no folder
    saved_as: str | None = None  # what the uploader's training calls the file or folder; only for showing
    uploader: Uploader | None = None  # None if a worker trained or registered it


class StoredInfo(BaseModel):
    """A checkpoint that was uploaded without a recipe, so that nothing can load it."""

    format_version: int = 1
    backend: Literal["upload"] = "upload"
    file: str | None = None
    saved_as: str | None = None
    uploader: Uploader
    step: int
    specs: None = None
    metrics: dict[str, float] = {}
    lineage: dict[str, Any] = {}


class ReportedInfo(BaseModel):
    """The policy of evaluations that were pushed here. Rollyard has only their results."""

    backend: Literal["reported"] = "reported"
    key: str  # later pushes with the same one join its row
    weights_hash: str | None
    name: str  # in the home of its first run
    specs: None = None
    metrics: dict[str, float] = {}
    lineage: dict[str, Any] = {}


Info = (
    CheckpointInfo | CorrectionInfo | ControllerInfo | RecipeInfo | StoredInfo | ServerInfo | ClientInfo | ReportedInfo
)
# The union is told apart by `backend`. Any other value names the back end of an ordinary model.
_INFO_TYPES: dict[str, type[Info]] = {
    each.model_fields["backend"].default: each for each in get_args(Info) if each is not CheckpointInfo
}
_UNLOADABLE = [name for name, each in _INFO_TYPES.items() if each in (ClientInfo, StoredInfo, ReportedInfo)]
UNLOADABLE = models.Q(info_json__backend__in=_UNLOADABLE)


class Checkpoint(Record):
    """A model's stored weights, or a registered server. jobs.serving turns either into something that acts."""

    name = models.CharField(max_length=200, unique=True)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="checkpoints")
    dataset = models.ForeignKey(Dataset, models.PROTECT, null=True, related_name="checkpoints")
    learnt_from = models.ManyToManyField(Dataset, related_name="taught")  # also those mixed in, and its ancestors'
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="fine_tunes")
    path = models.CharField(max_length=300)  # in storage
    bytes = models.BigIntegerField()
    files_hash = models.CharField(max_length=64, blank=True, default="")  # of its weights, once a push has needed it
    step = models.PositiveIntegerField()
    validation_loss = models.FloatField(null=True)
    colour = models.PositiveIntegerField()  # its place in the charts' palette
    info_json = models.JSONField(db_column="info")  # a copy of its checkpoint.json; `info` gives it typed
    encrypted_api_key = models.TextField(blank=True)  # a server's, after the name of the host that encrypted it

    def __str__(self) -> str:
        return self.name

    @property
    def api_key(self) -> str:
        """A registered server's key. It is never shown, logged or put in a download."""
        if not self.encrypted_api_key:
            return ""
        host, _, encrypted = self.encrypted_api_key.rpartition(" ")
        try:
            return encryption.decrypt(encrypted, "api-key")
        except encryption.Undecryptable as error:
            raise RunFailed(
                f"The API key of {self.name} was encrypted on {host} with a secret that {socket.gethostname()} lacks. "
                "Set ROLLYARD_SECRET_KEY on every host to that secret (if it was not set, it is in the file "
                "secret_key in that host's home). If the secret is lost, edit the server and enter its key again."
            ) from error

    @api_key.setter
    def api_key(self, key: str) -> None:
        self.encrypted_api_key = f"{socket.gethostname()} {encryption.encrypt(key, 'api-key')}" if key else ""

    @cached_property
    def info(self) -> Info:
        return _INFO_TYPES.get(self.info_json["backend"], CheckpointInfo).model_validate(self.info_json)

    @property
    def needs_parent(self) -> bool:
        return isinstance(self.info, CorrectionInfo)

    @property
    def file_name(self) -> str:
        """The name of the file or folder that it was made from, if that is known."""
        return self.info_json.get("saved_as") or self.info_json.get("file") or ""

    @property
    def loadable(self) -> bool:
        """Whether a worker can run it unaided, so that a page may offer it. UNLOADABLE selects the others."""
        return self.info_json["backend"] not in _UNLOADABLE
