"""In OpenPI's virtualenv: fills its cache with a tokenizer and random weights, in place of PaliGemma's and π0.5's."""

import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import sentencepiece
from flax import nnx
from openpi.models.pi0_config import Pi0Config

cache, random = Path(sys.argv[1]), np.random.default_rng(0)
(cache / "big_vision").mkdir(parents=True)
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter([f"Task: reach the goal, State: {n} {n + 1};\nAction: " for n in range(256)]),
    model_prefix=str(cache / "big_vision/paligemma_tokenizer"),
    vocab_size=250,
    hard_vocab_limit=False,
    model_type="bpe",
    minloglevel=2,
)
# No weight is zero, as some are in a new model, so the actions depend on every input.
shapes = nnx.state(nnx.eval_shape(Pi0Config(pi05=True).create, jax.random.key(0))).to_pure_dict()
weights = jax.tree.map(lambda each: random.normal(0, 0.1, each.shape).astype(each.dtype), shapes)
ocp.PyTreeCheckpointer().save(cache / "openpi-assets/checkpoints/pi05_base/params", {"params": weights})
