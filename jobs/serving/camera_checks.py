"""Finds the cameras that a mapping withholds from a policy. Many models mask a missing one, and only score worse."""

from jobs.models import Checkpoint
from jobs.models.checkpoints import RecipeInfo
from jobs.recipes import config
from policies.checks import CAMERAS, Check
from policies.serving.remote import RemotePolicy
from rollyard.policy.mapping import MappingError, ObservationMapping
from rollyard.specs import Specs


def with_doubts(check: Check, policy: RemotePolicy, checkpoint: Checkpoint | None, live: Specs) -> Check:
    """Adds them to the check of the cameras, unless the server itself has said which it wants."""
    said = policy.rollyard_metadata
    if check.name != CAMERAS or check.verdict == "mismatch" or (said and (said.specs or said.mapping)):
        return check
    if policy.trained:
        doubts = _against_training(policy.mapping, policy.trained, live, _trained_through_mapping(checkpoint))
    elif check.verdict == "unchecked":
        try:
            doubts = _without_training(policy.mapping, live)
        except MappingError:  # the first episode says why
            return check
    else:
        return check
    earlier = [check.detail] if check.verdict == "suspect" else []
    return Check(CAMERAS, "suspect", " ".join([*doubts, *earlier])) if doubts else check


def _trained_through_mapping(checkpoint: Checkpoint | None) -> bool:
    """Such a model never saw the dataset's other cameras."""
    if not (checkpoint and isinstance(info := checkpoint.info, RecipeInfo) and info.trained_here):
        return False
    recipe = config.load().recipes.get(info.recipe)
    return bool(recipe and recipe.train and recipe.train.applies_mapping)


def _against_training(mapping: ObservationMapping, trained: Specs, live: Specs, through_mapping: bool) -> list[str]:
    learnt, sent, doubts = mapping.fitted(trained).camera_names, mapping.fitted(live, trained).camera_names, []
    if not through_mapping and (unsent := ", ".join(name for name in trained.camera_names if name not in learnt)):
        doubts.append(f"Its training data has the camera {unsent}, which the mapping '{mapping.name}' does not send.")
    if set(learnt) & set(live.camera_names):  # if no name agrees, the dataset only calls them something else
        pairs = zip(learnt, sent, strict=True)
        doubts += [f"It was trained with {old}, and gets {new} in its place." for old, new in pairs if old != new]
    return doubts


def _without_training(mapping: ObservationMapping, live: Specs) -> list[str]:
    fitted, doubts = mapping.fitted(live), []
    if unsent := ", ".join(name for name in live.camera_names if name not in fitted.camera_names):
        doubts.append(f"The mapping '{mapping.name}' does not send the camera {unsent}.")
    keys = {each.key for each in fitted.cameras}
    if absent := " or ".join(each.camera for each in mapping.cameras if each.camera and each.key not in keys):
        doubts.append(f"The benchmark has no camera {absent}.")
    return [*doubts, "If the policy was trained with such a camera, it may score worse."] if doubts else []
