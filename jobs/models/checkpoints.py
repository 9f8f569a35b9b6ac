"""Checkpoints, and the servers that stand in for them."""

import socket

from django.db import models

from jobs import encryption
from jobs.errors import RunFailed
from jobs.models.datasets import Dataset
from jobs.models.records import Record
from jobs.models.runs import Run


class Checkpoint(Record):
    """Ours, a head that corrects its parent, a controller, another tool's that a recipe serves, or a server."""

    SERVER, CORRECTION, CONTROLLER = "server", "correction", "controller"

    name = models.CharField(max_length=200, unique=True)
    run = models.ForeignKey(Run, models.SET_NULL, null=True, related_name="checkpoints")
    dataset = models.ForeignKey(Dataset, models.PROTECT, null=True, related_name="checkpoints")
    learnt_from = models.ManyToManyField(Dataset, related_name="taught")  # also those mixed in, and its ancestors'
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="fine_tunes")
    path = models.CharField(max_length=300)  # in storage
    bytes = models.BigIntegerField()
    step = models.PositiveIntegerField()
    validation_loss = models.FloatField(null=True)
    colour = models.PositiveIntegerField()  # its place in the charts' palette
    info = models.JSONField()  # a copy of its checkpoint.json
    encrypted_api_key = models.TextField(blank=True)  # a server's, after the name of the host that encrypted it

    def __str__(self) -> str:
        return self.name

    @property
    def api_key(self) -> str:
        """Never shown, logged or put in a download."""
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

    @property
    def is_server(self) -> bool:
        return self.info.get("backend") == self.SERVER

    @property
    def is_correction(self) -> bool:
        return self.info.get("backend") == self.CORRECTION

    @property
    def is_controller(self) -> bool:
        return self.info.get("backend") == self.CONTROLLER

    @property
    def recipe(self) -> str | None:
        return self.info.get("recipe")

    @property
    def is_ours(self) -> bool:
        """A whole model of one of our back ends."""
        return not (self.is_server or self.is_correction or self.is_controller or self.recipe)
