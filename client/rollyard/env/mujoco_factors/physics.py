"""Mass and friction, which change the model."""

import copy

import mujoco
import numpy as np

from rollyard.env.mujoco_factors.workspace import Workspace

# Every array of the model that this module writes to.
CHANGED = (
    *("body_mass", "body_inertia", "body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0"),
    *("geom_friction", "pair_friction", "dof_frictionloss"),
)


def scale_mass(space: Workspace, multiple: float) -> None:
    model, bodies = space.model, list(space.objects)
    model.body_mass[bodies] *= multiple
    model.body_inertia[bodies] *= multiple
    # The solver reads constants that follow from the masses. mj_setConst would also redo welds, cameras and the
    # clipping planes, so it runs on a copy.
    derived = copy.copy(model)
    mujoco.mj_setConst(derived, mujoco.MjData(derived))
    dofs = np.isin(model.dof_bodyid, bodies)
    model.body_subtreemass[:] = derived.body_subtreemass
    model.body_invweight0[bodies] = derived.body_invweight0[bodies]
    model.dof_invweight0[dofs], model.dof_M0[dofs] = derived.dof_invweight0[dofs], derived.dof_M0[dofs]


def scale_friction(space: Workspace, multiple: float) -> None:
    """A contact takes the larger friction of its two geoms, so whatever an object may touch is scaled with it.

    Raising the objects' priority instead would also change how soft their contacts are.
    """
    model = space.model
    model.geom_friction[:] *= multiple
    model.pair_friction[:] *= multiple
    model.dof_frictionloss[np.isin(model.dof_bodyid, space.objects)] *= multiple
