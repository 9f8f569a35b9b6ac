"""An external env server, as the registry sees it."""

from typing import Annotated

from pydantic import Field

from rollyard.env.resets import listed
from rollyard.specs import Frozen
from simulators.registry import SimulatorEntry
from simulators.settings import Control, JsonMap, allowlisted, matching


class RemoteConfig(Frozen):
    url: Annotated[str, matching(r"wss?://\S{1,500}", "a ws:// or wss:// address")] = Field(
        title="Address", description="Such as ws://host:8002.", json_schema_extra=allowlisted("address")
    )
    tasks: Annotated[str, matching(r".*[^,\s].*", "at least one name")] = Field(
        title="Tasks", description="The server's names, with commas between them."
    )
    spec: JsonMap = Field("{}", title="Spec", description="What selects its tasks, as JSON.")
    token: JsonMap = Field("{}", title="Token", description="Added to the task's record at each reset, as JSON.")
    control: Control = "native"
    action_size: int | None = Field(
        None,
        ge=1,
        le=10_000,
        title="Action size",
        description="For native actions, if the server does not describe them.",
    )
    state: str = Field("", title="State keys", description="Leave empty for state, or else joint_pos and grip.")
    cameras: str = Field("", title="Camera keys", description="Leave empty for every picture.")
    done_is_success: bool = Field(
        False, title="Done means success", description="For a server that sends no verdict, as Positronic's LIBERO."
    )


ENTRY = SimulatorEntry(
    title="Remote server",
    adapter="simulators.remote.adapter:Remote",
    config=RemoteConfig,
    tasks={},
    description="Any simulator that is already served in the env protocol, such as Positronic's, by its ws:// address.",
    tasks_of=lambda config: listed(config.tasks),
    one_client=True,
    renders=False,
    runs_elsewhere=True,
)
