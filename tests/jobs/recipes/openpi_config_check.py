"""In OpenPI's virtualenv: the config that the form gives for the real π0.5, and a batch from OpenPI's own loader."""

import json
import sys
from dataclasses import replace

import numpy as np
from openpi.training import config as configs
from openpi.training import data_loader

from rollyard.policy.external import ExternalInfo
from rollyard.shims.openpi_config import train_config

info = ExternalInfo.model_validate_json(sys.argv[1])
config = replace(train_config(info), assets_base_dir=sys.argv[2])
theirs = configs.get_config("pi0_libero_low_mem_finetune")
data = config.data.create(config.assets_dirs, config.model)
rows = data_loader.transform_dataset(
    data_loader.create_torch_dataset(data, config.model.action_horizon, config.model), data, skip_norm_stats=True
)
np.savez(sys.argv[3], **rows[4]["image"], state=rows[4]["state"], actions=rows[4]["actions"])
found = {
    "variants": [config.model.paligemma_variant, config.model.action_expert_variant],
    "frozen_as_in_their_lora": repr(config.freeze_filter) == repr(theirs.freeze_filter),
    "masks": [bool(each) for each in rows[4]["image_mask"].values()],
    "rest": [config.ema_decay, config.fsdp_devices, config.weight_loader.params_path, config.lr_schedule.warmup_steps],
}
print(json.dumps(found))
