"""Picks a MuJoCo GL back end that really draws. `python -m simulators.gl` prints it."""

import os
import subprocess
import sys
from collections.abc import Mapping

INSTALL_LINE = "sudo apt-get install -y libegl1 libgl1 libgl1-mesa-dri libosmesa6"

# MuJoCo reads MUJOCO_GL once, at import, and a bad driver can crash, so each try is its own process.
_PROBE = """
import mujoco
from OpenGL.GL import GL_RENDERER, glGetString
model = mujoco.MjModel.from_xml_string('<mujoco><worldbody><geom size="1" rgba="1 0 0 1"/></worldbody></mujoco>')
data = mujoco.MjData(model)
mujoco.mj_forward(model, data)
with mujoco.Renderer(model, 16, 16) as renderer:
    renderer.update_scene(data)
    red, green, blue = renderer.render()[8, 8].tolist()
    name = glGetString(GL_RENDERER).decode()
assert red > green + 20, f'drew {red, green, blue} for a red ball'
print(name)
"""


class NoRenderer(RuntimeError):
    pass


def find_renderer(environment: Mapping[str, str] = os.environ) -> tuple[str, str]:
    """The first back end that draws, and its GL_RENDERER. A MUJOCO_GL that is already set is the only one tried."""
    usual = ["cgl", "glfw"] if sys.platform == "darwin" else ["egl", "osmesa", "glfw"]
    chosen = os.environ.get("MUJOCO_GL")
    failures = []
    for backend in [chosen] if chosen else usual:
        try:
            return backend, draw(backend, environment)
        except NoRenderer as failure:
            failures.append(f"  {backend}: {failure}")
    advice = "Unset MUJOCO_GL to try the others, or install" if chosen else "On Debian or Ubuntu, install"
    raise NoRenderer("\n".join(["MuJoCo cannot render here.", *failures, f"{advice} the libraries: {INSTALL_LINE}"]))


def ensure_backend() -> None:
    """Sets MUJOCO_GL if nobody has. Call it before importing mujoco."""
    if not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = find_renderer()[0]


def draw(backend: str, inherited: Mapping[str, str]) -> str:
    """Draws a test scene, and returns the GL_RENDERER that did. Raises NoRenderer."""
    environment = {**inherited, "MUJOCO_GL": backend}
    environment.pop("PYOPENGL_PLATFORM", None)
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True, timeout=60, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise NoRenderer("no picture in 60 s") from error
    if probe.returncode:
        # A context that could not be made raises again when it is freed, which says nothing of the cause.
        said = probe.stderr.partition("Exception ignored")[0].strip().splitlines()
        raise NoRenderer((said or [f"exit status {probe.returncode}"])[-1])
    return probe.stdout.strip().rpartition("\n")[2]


if __name__ == "__main__":
    try:
        print(find_renderer()[0])
    except NoRenderer as error:
        sys.exit(str(error))
