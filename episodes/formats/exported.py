"""What an export says about itself beyond its format's own fields, so that importing it gives the original back."""

from pydantic import BaseModel, Field

from rollyard.specs import StreamName, VectorSpec

FILE = "rollyard.json"  # in LeRobot's meta/, and beside RLDS's features.json
ATTRIBUTE = "rollyard"  # in HDF5, of the group that holds the episodes
# In an episode's row of LeRobot's meta/episodes, where `tasks` holds the prompts.
TASK = "rollyard_task"
TASK_AS_PROMPT = "rollyard_task_as_prompt"  # true if the task's name stands in for an empty prompt


class Exported(BaseModel):
    """Keys are named as the format's reader names them. It holds nothing per episode, which an edit would outdate."""

    cameras: dict[str, StreamName]  # key → the camera's name, in the original's order
    state_key: str | None  # None if the state is empty
    action_key: str
    state: VectorSpec
    action: VectorSpec
    control_dt: float = Field(ge=1e-3, le=10)
    lossy_frames: bool = False  # those of some episode had passed through a lossy codec before the export
