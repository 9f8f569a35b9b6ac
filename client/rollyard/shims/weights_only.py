"""The environment in which `torch.load` takes only tensors and plain data, whatever its caller asks for."""

from collections.abc import Mapping, MutableMapping

_FORCED, _FORBIDDEN = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


def force(environment: MutableMapping[str, str]) -> None:
    environment[_FORCED] = "1"
    environment.pop(_FORBIDDEN, None)


def is_forced(environment: Mapping[str, str]) -> bool:
    return environment.get(_FORCED) == "1"
