"""Notes the simulator's states while a peer's own evaluation code runs, and skips the frames that no policy sees."""

import numpy as np

_SETTLING_STEPS = 10


class Episodes:
    """Each episode's joint positions, after every step. Only every `execute`-th step is really rendered."""

    def __init__(self, execute, idle=0):
        self._execute, self._idle, self._all, self._steps = execute, idle, [], 0

    def follow(self, env_class, renderer_class, positions, blank):
        reset, step, render = env_class.reset, env_class.step, renderer_class.render

        def noted_reset(env, *arguments, **options):
            self._steps = -self._idle
            self._all.append([])
            return reset(env, *arguments, **options)

        def noted_step(env, action):
            self._steps += 1
            result = step(env, action)
            if self._steps > 0:
                self._all[-1].append(np.array(positions(env)))
            return result

        def seen_only(renderer, *arguments, **options):
            if self._steps < 0 or self._steps % self._execute:
                return blank(renderer, **options)
            return render(renderer, *arguments, **options)

        env_class.reset, env_class.step, renderer_class.render = noted_reset, noted_step, seen_only
        return self

    def save(self, path):
        np.savez(path, *(np.array(states) for states in self._all if states))


def libero(execute):
    from libero.libero.envs.env_wrapper import ControlEnv
    from robosuite.utils.binding_utils import MjSim

    def blank(sim, width, height, **options):
        return np.zeros((height, width, 3), np.uint8)

    return Episodes(execute, _SETTLING_STEPS).follow(ControlEnv, MjSim, lambda env: env.sim.data.qpos, blank)


def metaworld(execute):
    from metaworld.sawyer_xyz_env import SawyerXYZEnv

    def blank(env):
        return np.zeros((env.height, env.width, 3), np.uint8)

    return Episodes(execute).follow(SawyerXYZEnv, SawyerXYZEnv, lambda env: env.data.qpos, blank)
