"""Tries a user's environment out before it is served, so that a mistake shows in their terminal and not in a run."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from rollyard.env import code_version, protocol
from rollyard.env.base import Scene, Transition
from rollyard.env.guessing import Guesser, Reader, calling
from rollyard.env.reporting import Report, Source
from rollyard.env.resets import hash_of
from rollyard.env.spaces import Actions
from rollyard.env.wrapped import OLD_GYM_ADVICE, Moment, Setup, WrappedEnv, unwrapped
from rollyard.errors import RollyardError

USUAL_STEP_LIMIT = 1000  # for an environment that has none, and the most that a trial runs
_STEPS_COMPARED = 5
_SEED, _OTHER_SEEDS = 1, (2, 3, 4)


@dataclass(frozen=True)
class Options:
    """What `serve_env` was told. None is guessed."""

    cameras: Sequence[str] | None = None
    state: Sequence[str] | None = None
    prompt: str | None = None
    success: Any = None
    score: Any = None
    stages: Mapping[str, Source] = field(default_factory=dict)
    events: Mapping[str, Source] = field(default_factory=dict)
    positions: Mapping[str, Source] = field(default_factory=dict)
    expert: Callable[..., Any] | None = None
    max_steps: int | None = None
    rate: float | None = None
    repeatable: bool = True
    connections: int = 1


@dataclass(frozen=True)
class Task:
    """What a trial found."""

    make_env: Callable[[], Any]
    setup: Setup
    specs: dict[str, Any]
    code: code_version.Code
    expert_code: code_version.Code
    has_success: bool
    judged_at_reset: bool  # the user's own function may need a key that only a step's info has
    expert_repeats: bool
    said: Mapping[str, str]  # topic → what was chosen


class CheckedEnv(WrappedEnv):
    """Raises where a user's environment would spoil a recording or a result."""

    def reset(self, token: dict[str, Any]) -> Scene:
        self._shapes: dict[str, tuple[int, ...]] = {}
        return super().reset(token)

    def step(self, action: np.ndarray) -> Transition:
        result = super().step(action)
        if result.score is not None and not 0 <= result.score <= 1:
            raise ValueError(f"A score runs from 0 to 1, and that of step {self.moment.steps} is {result.score:g}.")
        return result

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        seen = super().observe(cameras)
        for name, value in seen.items():
            if (first := self._shapes.setdefault(name, value.shape)) != value.shape:
                raise ValueError(f"The shape of {name} changed from {first} to {value.shape}.")
        if not np.isfinite(seen[protocol.STATE]).all():
            raise ValueError(f"The state of step {self.moment.steps} holds NaN or infinity.")
        return seen


def try_out(name: str, make_env: Callable[[], Any], options: Options) -> Task:
    """No two instances exist at once, unless several connections are to be served."""
    env = make_env()
    with closing(env) if hasattr(env, "close") else nullcontext():
        guesser = Guesser(_first_moment(env))
        simulator = CheckedEnv(env, _view(name, guesser, options))
        judges = [each for each in (options.success, options.score) if callable(each)]
        code, expert_code = code_version.of(env, make_env, *judges), code_version.of(None, options.expert)
        has_success = _add_rules(simulator, guesser, options)
        specs, first = simulator.reset({protocol.SEED: _SEED}).specs, list(_trace(simulator, _SEED))
        others = [list(_trace(simulator, seed, render=False)) for seed in _OTHER_SEEDS]
        if options.repeatable:
            _require_equal(first, _trace(simulator, _SEED, render=False), "when it was reset again")
        if options.repeatable and all(trace == first for trace in others):
            guesser.say("warning", "four seeds gave the same episode, so more episodes may add no evidence")
        expert_repeats = not options.expert or not options.repeatable or _expert_repeats(simulator)
        if not expert_repeats:
            guesser.say("expert", "it acted differently in equal episodes, so its runs are marked as not repeatable")
    if options.repeatable:
        _compare_new_instances(make_env, simulator.setup, first, options.connections)
    code &= code_version.of(env, make_env, *judges)  # what changed meanwhile, such as a counter, is no setting
    code = replace(code, facts=code.facts | {repr(specs["action"])})  # policies' actions are clipped to its bounds
    expert_code &= code_version.of(None, options.expert)
    judged_at_reset, setup = not callable(options.success), simulator.setup
    return Task(make_env, setup, specs, code, expert_code, has_success, judged_at_reset, expert_repeats, guesser.said)


def _first_moment(env: Any) -> Moment:
    if missing := [name for name in ("reset", "step", "action_space") if not hasattr(env, name)]:
        raise RollyardError(f"The factory returned a {type(env).__name__}, which has no {' or '.join(missing)}.")
    if hasattr(env, "single_action_space") and hasattr(env, "num_envs"):
        raise RollyardError("The factory returned a vector environment. Return one alone, and give connections=N.")
    try:
        Actions(env.action_space)
    except ValueError as error:
        raise RollyardError(str(error)) from None
    try:
        inspect.signature(env.reset).bind(seed=_SEED)
    except TypeError:
        raise RollyardError(f"The environment's reset must take seed=, as in Gymnasium. {OLD_GYM_ADVICE}") from None
    start = env.reset(seed=_SEED)
    if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
        expected = "(observation, info), as in Gymnasium"
        raise RollyardError(f"The environment's reset must return {expected}. {OLD_GYM_ADVICE}")
    return Moment(env, *start)


def _view(task: str, guesser: Guesser, options: Options) -> Setup:
    cameras = guesser.cameras(options.cameras)
    reported = [*options.stages.values(), *options.events.values(), *options.positions.values()]
    state, private = guesser.state(options.state, cameras, [options.success, options.score, *reported])
    if not cameras and not state:
        raise RollyardError("A policy would see nothing. Name some keys of the observation in cameras or state.")
    instruction, source = guesser.instruction(options.prompt, task)
    return Setup(
        task,
        cameras,
        {part.name: [part] for part in state},
        private,
        hashed_cameras=list(cameras),
        instruction=instruction,
        new_expert=_expert_maker(options.expert) if options.expert else None,
        conditions={
            "state": [part.name for part in state],
            "prompt": options.prompt if source == "fixed text" else source,
        },
    )


def _expert_maker(expert: Callable[..., Any]) -> Callable[[], Reader]:
    """A class gives each episode an instance of its own. An object with `reset` is reset instead."""

    def new_expert() -> Reader:
        made: Any = expert() if isinstance(expert, type) else expert
        if hasattr(made, "reset"):
            made.reset()
        return calling("expert", getattr(made, "act", made))

    return new_expert


def _add_rules(simulator: WrappedEnv, guesser: Guesser, options: Options) -> bool:
    """Completes the setup from a whole episode, and returns whether it has a success."""
    own_limit, actions = _declared_limit(simulator.env), simulator.actions
    longest = min(options.max_steps or own_limit or USUAL_STEP_LIMIT, USUAL_STEP_LIMIT)
    info_keys, last = _whole_episode(simulator, _SEED, longest)
    if own_limit is None and last.truncated:
        again = _whole_episode(simulator, _OTHER_SEEDS[0], longest)[1]
        own_limit = last.steps if again.truncated and again.steps == last.steps else None
    elif own_limit and options.max_steps and options.max_steps > own_limit:
        raise RollyardError(
            f"max_steps is {options.max_steps}, but the environment ends its episodes after {own_limit} steps. "
            "Raise its own limit, as in gymnasium.make(…, max_episode_steps=N)."
        )
    success, judged_by = guesser.success(options.success, info_keys)
    score, scored_by = guesser.score(options.score, info_keys)
    if both := [name for name, source in options.events.items() if options.stages.get(name, source) != source]:
        raise RollyardError(f"events: '{both[0]}' is the name of a stage already. Give this event another.")
    conditions = guesser.reported("stages", options.stages, info_keys)
    conditions |= guesser.reported("events", options.events, info_keys)
    report = Report(list(options.stages), conditions, guesser.reported("positions", options.positions, info_keys))
    limit = options.max_steps or own_limit or USUAL_STEP_LIMIT
    origin = "" if options.max_steps else ", its own" if own_limit else ", since it declares none"
    guesser.say("step limit", f"{limit}{origin}", guessed=not options.max_steps)
    control_dt, origin = (1 / options.rate, "") if options.rate else _own_control_dt(simulator.env)
    guesser.say("rate", f"{1 / control_dt:g} Hz{origin and ', '}{origin}", guessed=not options.rate)
    guesser.say("action", f"{'a choice among' if actions.discrete else 'a vector of'} {actions.size}")
    setup = simulator.setup
    simulator.setup = replace(
        setup,
        success=success or setup.success,
        score=score,
        report=report,
        step_limit=limit,
        control_dt=float(control_dt),
        conditions={**setup.conditions, "success": judged_by, "score": scored_by},
    )
    return success is not None


def _declared_limit(env: Any) -> int | None:
    found = [getattr(getattr(env, "spec", None), "max_episode_steps", None)]
    for layer in code_version.layers_of(env):
        found += [getattr(layer, name, None) for name in ("max_episode_steps", "_max_episode_steps")]
    return min((int(each) for each in found if isinstance(each, int | np.integer) and each > 0), default=None)


def _own_control_dt(env: Any) -> tuple[float, str]:
    """Where a frame lasts several times `dt`, that is the step of the physics and not of the policy."""
    dt, frames = getattr(unwrapped(env), "dt", None), getattr(env, "metadata", {}).get("render_fps")
    if dt and not (frames and dt * frames < 0.6):
        return dt, "from dt"
    return (1 / frames, "from render_fps") if frames else (0.1, "since it declares none")


def _whole_episode(simulator: WrappedEnv, seed: int, most_steps: int) -> tuple[set[str], Moment]:
    """The keys that its infos had, and its end. The expert acts if there is one, since some keys come with success."""
    simulator.reset({protocol.SEED: seed})
    keys = set(simulator.moment.info)
    for action in islice(_actions(simulator, expert=simulator.setup.new_expert is not None), most_steps):
        ended = simulator.step(action).terminated
        keys.update(simulator.moment.info)
        if ended:
            break
    return keys, simulator.moment


def _actions(simulator: WrappedEnv, *, expert: bool) -> Iterator[np.ndarray]:
    """The expert's, or small ones about the middle of the range that are the same every time."""
    spec, size, random = simulator.actions.spec, simulator.actions.size, np.random.default_rng(0)
    low, high = np.array(spec.get("low", [-1] * size)), np.array(spec.get("high", [1] * size))
    while True:
        wander = low + (high - low) * random.uniform(0.45, 0.55, size)
        yield simulator.expert_action() if expert else wander.astype(np.float32)


def _trace(simulator: WrappedEnv, seed: int, *, render: bool = True, expert: bool = False) -> Iterator[str]:
    """A hash for the reset, and for each of the first steps."""
    yield simulator.reset({protocol.SEED: seed}).start_hash
    for action in islice(_actions(simulator, expert=expert), _STEPS_COMPARED):
        simulator.positions()  # which raises for bad ones
        result = simulator.step(action)
        seen = simulator.observe(list(simulator.setup.cameras) if render else [])
        yield hash_of(action, seen[protocol.SIM_STATE], np.array([result.goal_met, result.terminated]))
        if result.terminated:
            return


def _expert_repeats(simulator: WrappedEnv) -> bool:
    once, again = (list(_trace(simulator, _SEED, render=False, expert=True)) for _ in range(2))
    return once == again


def _compare_new_instances(make_env: Callable[[], Any], setup: Setup, first: list[str], connections: int) -> None:
    with closing(CheckedEnv(make_env(), setup)) as one:
        _require_equal(first, _trace(one, _SEED), "in a new instance")
        if connections == 1:
            return
        with closing(CheckedEnv(make_env(), setup)) as other:
            disturbance, beside = _trace(other, _OTHER_SEEDS[0]), []
            for each in _trace(one, _SEED):
                beside.append(each)
                next(disturbance, None)
    if beside != first:
        raise RollyardError("Two instances of the environment disturb each other, so serve it with connections=1.")


def _require_equal(first: list[str], again: Iterator[str], when: str) -> None:
    for step, (one, other) in enumerate(zip(first, again, strict=False)):
        if one != other:
            what = f"a different step {step} for the same actions" if step else "a different initial state"
            raise RollyardError(
                f"The environment does not repeat: {when}, the same seed gave {what}. "
                "Draw all of its randomness from the seed, such as from self.np_random after super().reset(seed=seed). "
                "If you cannot, give repeatable=False, and its runs are marked as not repeatable."
            )
