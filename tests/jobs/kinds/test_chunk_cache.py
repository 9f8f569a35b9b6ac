"""A checkpoint's number can pass to another when a database is restored or replaced. Its cached chunks must not."""

from types import SimpleNamespace

import numpy as np

from jobs.kinds.correct.executor import CorrectExecutor
from jobs.launch.launching import launch
from jobs.queue import claims
from policies.correction.info import Base
from tests.support.stamping import HORIZON, Stamping
from tests.support.synthetic import checkpoint
from tests.support.training import numbered


class Shifted(Stamping):
    def infer_chunk(self, *arguments, **options):
        chunk = super().infer_chunk(*arguments, **options)
        chunk.actions[:] += 100
        return chunk


def test_other_weights_under_the_same_number_get_chunks_of_their_own(home, tmp_path):
    run = launch("evaluate", {"policy": "zero", "benchmark": "toy/point", "episodes": 1}, inline=True)
    executor, claim, parent = CorrectExecutor(run, tmp_path), claims.claim_next(run.pk, "host/a"), checkpoint("base")
    episode = SimpleNamespace(folder=numbered(tmp_path, 7, 3, stride=1).folder)
    firsts = []
    for identity, policy in (("forgotten", Stamping()), ("new", Shifted()), ("forgotten", None)):
        base = Base(name="base", identity=identity, horizon=HORIZON, latent_width=1)
        with np.load(executor._cached_chunks(claim, parent, policy, base, [episode])[episode.folder]) as chunks:
            firsts.append(chunks["chunk"].flat[0])
    assert firsts == [0, 100, 0]
