"""The kinds of run that come with Rollyard, in the order of the launch page."""

from typing import Any

from jobs.kind import RunKind
from jobs.kinds.collect.spec import Collect
from jobs.kinds.correct.spec import Correct
from jobs.kinds.evaluate.spec import Evaluate
from jobs.kinds.exporting.spec import Export
from jobs.kinds.importing.spec import Import
from jobs.kinds.install.spec import Install
from jobs.kinds.latents.spec import MapLatents
from jobs.kinds.register.spec import Register
from jobs.kinds.reinforce.spec import Reinforce
from jobs.kinds.replay.spec import Replay
from jobs.kinds.train.spec import Train

KINDS: dict[str, RunKind[Any]] = {
    "collect": Collect(),
    "train": Train(),
    "correct": Correct(),
    "reinforce": Reinforce(),
    "evaluate": Evaluate(),
    "replay": Replay(),
    "latents": MapLatents(),
    "install": Install(),
    "register": Register(),
    "import": Import(),
    "export": Export(),
}
