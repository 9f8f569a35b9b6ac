"""A whole policy source as a plug-in: `constant:0.25` sends that value in every dimension, at every step."""

from dataclasses import dataclass

import numpy as np

from jobs.errors import BadParameters
from jobs.serving.handle import PolicyHandle
from jobs.serving.source import PolicySource
from policies.base import Decision, Policy, Session


@dataclass
class ConstantSession(Session):
    action: np.ndarray

    def act(self, observation):
        return Decision(self.action[None])


@dataclass
class ConstantPolicy(Policy):
    value: float

    def session(self, key, specs):
        return ConstantSession(np.full(specs.action.size, self.value, np.float32))


@dataclass(frozen=True, kw_only=True)
class Constant(PolicySource):
    value: float

    @classmethod
    def named(cls, name):
        if not name.startswith("constant:"):
            return None
        try:
            return cls(value=float(name.removeprefix("constant:")))
        except ValueError as error:
            raise BadParameters({"policy": "Write a number after the colon, as in constant:0.25."}) from error

    def open(self, options, context):
        return PolicyHandle(ConstantPolicy(self.value), video_stride=8)
