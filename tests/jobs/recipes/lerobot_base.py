"""FOLDER STATE ACTION: saves a small ACT whose cameras are those of lerobot/smolvla_base, 256 pixels a side."""

import sys

from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors

folder, state, action = sys.argv[1], *map(int, sys.argv[2:])
cameras = {f"observation.images.camera{n}": PolicyFeature(FeatureType.VISUAL, (3, 256, 256)) for n in (1, 2, 3)}
config = ACTConfig(
    input_features=cameras | {"observation.state": PolicyFeature(FeatureType.STATE, (state,))},
    output_features={"action": PolicyFeature(FeatureType.ACTION, (action,))},
    device="cpu",
    dim_model=32,
    dim_feedforward=32,
    n_encoder_layers=1,
    use_vae=False,
    chunk_size=4,
    n_action_steps=4,
    pretrained_backbone_weights=None,
)
for part in (ACTPolicy(config), *make_pre_post_processors(config)):
    part.save_pretrained(folder)
