"""`import`: turns HDF5, Zarr, RLDS, LeRobot or a Rollyard download into a dataset."""

import os
import re
import socket
from typing import Annotated, Any

from pydantic import AfterValidator

from episodes.formats.lerobot.files import HUB
from episodes.formats.names import FILE_FORMATS, Format
from episodes.formats.rlds.layouts import Layout
from jobs.catalog import outputs
from jobs.catalog.hub import hub_id
from jobs.errors import BadParameters
from jobs.kind import Plan, RunKind
from jobs.models import Output, Run, Worker
from jobs.params import NAME_IS_OPTIONAL, STEP_MARK, Line, Names, NewName, Params, PathText, Rate, field
from jobs.storage import uploads
from rollyard.recording import Channels, Orientation

FIRST_ITEM = "import"
NO_KEYS = "none"
_GUESSED = "Guessed if not given."
_OR_NONE = f"Guessed if not given, and {NO_KEYS} takes no key."

_Keys = Annotated[Names, AfterValidator(lambda names: [] if names == [NO_KEYS] else names)]


class ImportParams(Params):
    path: PathText = field(
        title="Path or Hugging Face id",
        description="A file, folder or zip on the server, or a LeRobot dataset such as lerobot/pusht.",
        allowlist="dataset",
    )
    name: NewName | None = field(None, title="Dataset name", description=NAME_IS_OPTIONAL)
    format: Format | None = field(None, title="Format", description="Detected if not given.")
    cameras: _Keys | None = field(None, title="Cameras", description=_OR_NONE)
    state: _Keys | None = field(None, title="State", description=f"These keys are joined in order. {_OR_NONE}")
    action: Names | None = field(None, title="Action", description=f"These keys are joined in order. {_GUESSED}")
    splits: Names | None = field(
        None, title="Splits", description="Those to read from an RLDS dataset. Empty reads all."
    )
    prompt_key: Line | None = field(None, title="Prompt from", description="The key that holds the prompt, or none.")
    prompt: Line | None = field(None, title="Prompt", description="For episodes that have none.")
    orientation: Orientation | None = field(
        None, title="Orientation", description="Turn the frames the way that the policy will see them live."
    )
    channels: Channels | None = field(
        None, title="Colour order", description="Choose bgr if red and blue look exchanged."
    )
    rate: Rate | None = field(None, title="Rate", description="Steps per second. Nothing is resampled.")
    rlds_layout: Layout | None = field(
        None, title="Also export as RLDS", description="In this layout, as soon as the dataset is there."
    )

    @property
    def corrections(self) -> dict[str, Any]:
        """The parameters that override the guesses about how to read the source."""
        return self.model_dump(exclude={"path", "name", "format", "rlds_layout"}, exclude_none=True)


def locate(text: str) -> str:
    """An absolute path that exists, or hf://owner/name."""
    if name := hub_id(text):
        return HUB + name
    if os.path.isfile(path := os.path.abspath(os.path.expanduser(text))) or os.path.isdir(path):
        return path
    raise BadParameters({"path": f"There is no file or folder {path} on the server."})


def suggested_name(path: str) -> str:
    parts = [part for part in path.partition(STEP_MARK if path.startswith(HUB) else "\0")[0].split("/") if part]
    named = [part for part in parts if not re.fullmatch(r"[0-9]+(\.[0-9]+){2}", part)]  # not TFDS's version folder
    stem, ending = os.path.splitext(name := named[-1] if named else "imported")
    plain = stem if ending.lower() in (*FILE_FORMATS, ".zip") else name
    return outputs.unused_name(Output.DATASET, plain.removesuffix(".zarr"))


class Import(RunKind[ImportParams]):
    title = "Import"
    description = "Read HDF5, Zarr, RLDS, LeRobot or a Rollyard download, and keep it as a dataset."
    params = ImportParams
    executor = "jobs.kinds.importing.executor:ImportExecutor"
    gpu_use = "none"
    makes_dataset = True

    def plan(self, params: ImportParams) -> Plan:
        path = locate(params.path)
        if path.startswith(HUB) and params.format not in (None, "lerobot"):
            raise BadParameters({"format": "Only LeRobot datasets come from Hugging Face."})
        uploads.publish(path)
        name = params.name or suggested_name(path)
        export = {"dataset": name, "format": "rlds", "layout": params.rlds_layout}
        return Plan(
            title=f"Import {name}",
            params=params.model_copy(update={"name": name, "path": path}),
            items={FIRST_ITEM: {}},
            makes=[(Output.DATASET, name)],
            followers=[("export", export)] if params.rlds_layout else [],
        )

    def suits(self, worker: Worker, run: Run) -> bool:
        """A host that lacks the path does not join in. It tries only if no other has seen it, and the run says so."""
        path = run.params["path"]
        if path.startswith(HUB) or uploads.from_elsewhere(path) or os.path.exists(path):
            return True
        seen_by = run.items.filter(key=FIRST_ITEM).values_list("payload__host", flat=True).first()
        return run.status == Run.Status.QUEUED and seen_by in (None, socket.gethostname())
