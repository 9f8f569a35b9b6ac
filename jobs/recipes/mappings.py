"""Fits an observation mapping to what a recipe's trainer does, so that a model is served as it was trained."""

from jobs.recipes.schema import Training
from rollyard.policy.mapping import CameraKey, MappingError, ObservationMapping
from rollyard.specs import Specs


def as_trained(training: Training, mapping: ObservationMapping, exported: Specs) -> ObservationMapping:
    """Raises MappingError for a model that could not be evaluated once it was trained."""
    named, size = f"The observation mapping '{mapping.name}'", exported.action.size
    if training.applies_mapping:
        if mapping.action_columns:
            raise MappingError(f"{named} selects action columns, but this model learns the dataset's own actions.")
    elif mapping.reply_size and mapping.reply_size < size:
        raise MappingError(f"This model returns {mapping.reply_size} action values, and the dataset's have {size}.")
    if not training.cameras_in_order:
        return mapping
    if unsent := exported.camera_names[len(mapping.cameras) :]:
        raise MappingError(f"{named} has no key for the camera {', '.join(unsent)}, which the model would train with.")
    cameras = tuple(
        CameraKey(key=each.key, camera=name, position=position)
        for position, (each, name) in enumerate(zip(mapping.cameras, exported.camera_names, strict=False))
    )
    return mapping.model_copy(update={"cameras": cameras})
