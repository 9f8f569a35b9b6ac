"""Serves the policy that a recipe's `policy = "module:loader"` makes of a checkpoint, from that recipe's virtualenv."""

import argparse
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rollyard import devices
from rollyard.errors import DeviceUnavailable
from rollyard.policy import websocket_server
from rollyard.policy.instances import Instances
from rollyard.policy.model_thread import ModelThread
from rollyard.shims import weights_only

_ONLY_WEIGHTS = (
    "An uploaded checkpoint may hold only tensors and plain data, because anything else could run code. "
    "Save a state_dict, and settings as a dict of numbers and text."
)
_ON_THE_CPU = f'Or give this recipe environment = {{ {devices.GPUS_VARIABLE} = "0" }}.'
_DEVICE_CHECKS: dict[str, Callable[..., object]] = {"torch": devices.torch_device, "jax": devices.require_jax_device}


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


def require_a_gpu_if_given(*, repeatable: bool) -> None:
    """A loader chooses its own device, and most take the CPU in silence if their framework sees no GPU."""
    failures = []
    for framework, check in _DEVICE_CHECKS.items():
        if devices.gpus_given() and framework in sys.modules:
            try:
                check(repeatable=repeatable)
            except DeviceUnavailable as error:
                failures.append(error)
            else:
                return  # the other may be there only to load data
    if failures:
        raise DeviceUnavailable(f"{failures[0]} {_ON_THE_CPU}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    del sys.argv[1:]  # a training script may read its own arguments as it is imported
    devices.set_repeatable_environment()  # it would be too late once the policy has said that it is repeatable
    loader = find_loader(args.loader)
    instances, thread = Instances(partial(load, loader, args.checkpoint), {}), ModelThread()
    require_a_gpu_if_given(repeatable=instances.traits.repeatable)
    # Instances may share one network, so all of them run on the thread that loaded the first.
    thread.serve(websocket_server.listen(partial(instances.connect, thread.run), websocket_server.LOOPBACK, args.port))


if __name__ == "__main__":
    main()
