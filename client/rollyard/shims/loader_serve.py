"""Serves the policy that a recipe's `policy = "module:loader"` makes of a checkpoint, from that recipe's virtualenv."""

import argparse
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollyard.policy.serving import serve
from rollyard.policy.websocket_server import LOOPBACK
from rollyard.shims import weights_only

_ONLY_WEIGHTS = (
    "An uploaded checkpoint may hold only tensors and plain data, because anything else could run code. "
    "Save a state_dict, and settings as a dict of numbers and text."
)


def find_loader(reference: str) -> Callable[[Path], Any]:
    forced = weights_only.is_forced(os.environ)
    sys.path.insert(0, os.getcwd())  # the recipe's directory
    loader = pkgutil.resolve_name(reference)
    if forced:  # some libraries turn it off as they are imported
        weights_only.force(os.environ)
    return loader


def load(loader: Callable[[Path], Any], checkpoint: Path) -> Any:
    try:
        policy = loader(checkpoint)
    except pickle.UnpicklingError as error:
        if weights_only.is_forced(os.environ):  # torch's own advice is to pass weights_only=False, which has no effect
            raise pickle.UnpicklingError(_ONLY_WEIGHTS) from error
        raise
    if isinstance(policy, type) or not all(callable(getattr(policy, name, None)) for name in ("reset", "act")):
        raise TypeError(f"The loader must return an object with `reset` and `act`, but it returned {policy!r:.200}.")
    return policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    del sys.argv[1:]  # a training script may read its own arguments as it is imported
    loader = find_loader(args.loader)
    serve(lambda: load(loader, args.checkpoint), port=args.port, host=LOOPBACK)


if __name__ == "__main__":
    main()
