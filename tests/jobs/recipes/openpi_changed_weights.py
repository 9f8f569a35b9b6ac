"""In OpenPI's virtualenv: for each params folder and the next, whether each weight that both have has changed."""

import json
import sys
from itertools import pairwise

import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from openpi.models.model import restore_params

saves = [flatten_dict(restore_params(folder, dtype=jnp.bfloat16), sep="/") for folder in sys.argv[1:]]
print(json.dumps([{name: bool((old[name] != new[name]).any()) for name in old} for old, new in pairwise(saves)]))
