"""The observation mappings that come with Rollyard, by name."""

import tomllib
from pathlib import Path

from rollyard.policy.mapping import ObservationMapping

LAYOUTS = {
    name: ObservationMapping(name=name, **fields)
    for name, fields in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items()
}
OWN = LAYOUTS["rollyard"]
