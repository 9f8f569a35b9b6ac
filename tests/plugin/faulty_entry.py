from typing import Literal

from pydantic import Field

from simulators.metaworld.entry import MetaWorldConfig
from simulators.metaworld.tasks import INSTRUCTIONS
from simulators.registry import SimulatorEntry


class Config(MetaWorldConfig):
    fault: Literal["flip", "bgr", "scaled"] = Field("flip", title="Fault")


ENTRY = SimulatorEntry("Faulty", "faulty_adapter:Faulty", Config, {"reach": INSTRUCTIONS["reach"]}, has_expert=True)
