"""CONVERTER ARRAYS: runs OpenPI's own LIBERO converter, with these rows in place of the RLDS datasets that it reads."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np


def episodes(arrays):
    rows, steps = dict(np.load(arrays)), []
    for row, is_last in enumerate(rows["is_last"]):
        seen = {key: rows[key][row] for key in ("image", "wrist_image", "state")}
        prompt = str(rows["task"][row]).encode()
        steps.append({"observation": seen, "action": rows["actions"][row], "language_instruction": prompt})
        if is_last:
            yield {"steps": SimpleNamespace(as_numpy_iterator=steps.copy().__iter__)}
            steps.clear()


def main(converter, arrays):
    def load(name, **_):
        return episodes(arrays) if "spatial" in name else []

    from lerobot.common.datasets import lerobot_dataset  # noqa: F401 (before it could find the stand-in below)

    sys.modules["tensorflow_datasets"] = SimpleNamespace(load=load)
    runpy.run_path(converter)["main"]("unused")


if __name__ == "__main__":
    main(*sys.argv[1:])
