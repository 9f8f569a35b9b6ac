"""`export`: writes a dataset as LeRobot, RLDS or HDF5."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from episodes.formats.exporting import ExportError, require_even_sizes, with_cameras
from episodes.formats.rlds.layouts import Layout, kinder_specs
from jobs.catalog import outputs
from jobs.errors import BadParameters, blaming
from jobs.kind import Plan, RunKind
from jobs.models import Dataset, Run
from jobs.params import NOT_A_FLAG, Line, Params, field
from rollyard.policy.traits import LARGEST_IMAGE
from rollyard.specs import Specs

DEFAULT_CRF, DEFAULT_QUALITY = 23, 95
NO_CAMERAS = "none"
_TITLES = {"lerobot": "LeRobot", "rlds": "RLDS", "hdf5": "HDF5"}


class ExportParams(Params):
    dataset: Line = field(
        title="Dataset", description="Steps without frames are rendered by replay.", choices="dataset"
    )
    format: Literal["lerobot", "rlds", "hdf5"] = field(
        "lerobot", title="Format", description="RLDS is stored as TFDS stores it, and HDF5 as robomimic does."
    )
    version: Literal["v3.0", "v2.1"] | None = field(
        None, title="LeRobot version", description="The default is v3.0. OpenPI needs v2.1."
    )
    layout: Layout | None = field(
        None, title="RLDS layout", description="The default is generic. The others are KinDER's."
    )
    frames: Literal["lossless", "lossy"] = field(
        "lossless",
        title="Frames",
        description="Lossy is smaller, but a policy can learn the artefacts of H.264 or JPEG and then fail on live "
        "frames. docs/performance.md has a measurement.",
    )
    actions: Literal["labels", "executed"] = field(
        "labels",
        title="Actions",
        description="What the main column holds: the clean labels to imitate, or the executed actions, which explain "
        "the motion. Where they differ, the others get a second column.",
    )
    image_size: Annotated[int, Field(ge=16, le=LARGEST_IMAGE), NOT_A_FLAG] | None = field(
        None,
        title="Image size",
        description="Fits each frame into a square of this side, centred on black, as training does. Empty keeps the "
        "recorded size.",
    )
    cameras: Line | None = field(
        None,
        title="Cameras",
        description=f"Such as corner,wrist, or {NO_CAMERAS}. Empty keeps all. For KinDER: base, wrist, overview.",
        advanced=True,
    )
    crf: Annotated[int, Field(ge=1, le=51), NOT_A_FLAG] | None = field(
        None, title="Video CRF", description=f"For lossy LeRobot. 1 is best; empty means {DEFAULT_CRF}.", advanced=True
    )
    quality: Annotated[int, Field(ge=1, le=100), NOT_A_FLAG] | None = field(
        None,
        title="JPEG quality",
        description=f"For lossy RLDS. 100 is best; empty means {DEFAULT_QUALITY}.",
        advanced=True,
    )

    @property
    def format_title(self) -> str:
        variant = (self.version or "v3.0") if self.format == "lerobot" else self.layout
        return f"{_TITLES[self.format]} {variant or ''}".strip()

    @property
    def video_crf(self) -> int | None:
        return (self.crf or DEFAULT_CRF) if (self.format, self.frames) == ("lerobot", "lossy") else None

    @property
    def jpeg_quality(self) -> int | None:
        return (self.quality or DEFAULT_QUALITY) if (self.format, self.frames) == ("rlds", "lossy") else None


def exported_specs(params: ExportParams, specs: Specs) -> tuple[Specs, list[str]]:
    """The specs with only the cameras to write, at their recorded size, and warnings. May raise BadParameters."""
    warnings: list[str] = []
    if params.cameras:
        names = [] if params.cameras == NO_CAMERAS else params.cameras.replace(",", " ").split() or [params.cameras]
        with blaming("cameras", ExportError):
            specs = with_cameras(specs, list(dict.fromkeys(names)))
    if params.layout and params.layout != "generic":
        with blaming("cameras" if params.cameras and specs.state.size else "layout", ExportError):
            specs = kinder_specs(params.layout, specs, in_order=bool(params.cameras), warn=warnings.append)
    if params.video_crf and params.image_size:
        if params.image_size % 2:
            raise BadParameters({"image_size": "Lossy video needs an even size."})
    elif params.video_crf:
        with blaming("frames", ExportError):
            require_even_sizes(specs)
    return specs, warnings


def _refuse_idle_settings(params: ExportParams) -> None:
    """Refuses a setting that would be ignored, since whoever gave it expects an effect."""
    idle = {
        "version": (params.version and params.format != "lerobot", "Only the format lerobot has versions."),
        "layout": (params.layout and params.format != "rlds", "Only the format rlds has layouts."),
        "frames": (params.frames == "lossy" and params.format == "hdf5", "HDF5 holds raw pixels: choose lossless."),
        "image_size": (params.image_size and params.cameras == NO_CAMERAS, "There are no frames to resize."),
        "crf": (params.crf and not params.video_crf, "This applies only to lerobot with lossy frames."),
        "quality": (params.quality and not params.jpeg_quality, "This applies only to rlds with lossy frames."),
    }
    if errors := {name: message for name, (wrong, message) in idle.items() if wrong}:
        raise BadParameters(errors)


class Export(RunKind[ExportParams]):
    title = "Export"
    description = "Write a dataset in an external format, with a frame at every step."
    params = ExportParams
    executor = "jobs.kinds.exporting.executor:ExportExecutor"
    gpu_use = "none"

    def plan(self, params: ExportParams) -> Plan:
        _refuse_idle_settings(params)
        output = outputs.find_dataset(params.dataset)
        dataset = Dataset.objects.filter(name=params.dataset).first()
        if dataset is not None:  # one that is still being made is checked when the run starts
            exported_specs(params, dataset.typed_specs)
        return Plan(
            title=f"Export {params.dataset} as {params.format_title}",
            params=params,
            items={"export": {}},
            needs=[output],
            fields={"dataset": dataset, "needs_frames": params.cameras != NO_CAMERAS},
        )

    def downloads(self, run: Run) -> Mapping[str, str]:
        return {"export": run.result["folder"]} if "folder" in run.result else {}
