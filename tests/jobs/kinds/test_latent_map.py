import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jobs.kinds.latents.latent_map import POINT, LatentMap


@pytest.fixture
def made(tmp_path):
    """Episodes 0 to 9 were rolled out and 10 to 29 trained on. Episode 0 strays further with each step."""
    points = np.zeros(1500, POINT)
    points["episode"], points["step"] = np.divmod(np.arange(1500), 50)
    points["training"] = points["episode"] >= 10
    points["step"] *= 4
    latents = np.random.default_rng(0).normal(size=(1500, 6)) * [5, 3, 1, 1, 1, 1] + 100
    latents[:50, 5] += np.linspace(0, 8, 50)
    built, shown = LatentMap.build(points, latents)
    built.save(tmp_path / "map")
    return LatentMap.load(tmp_path / "map"), latents, shown


def test_the_plane_is_the_runs_first_two_principal_components(made):
    latent_map, latents, shown = made
    left, values, _ = np.linalg.svd(latents[:500] - latents[:500].mean(0), full_matrices=False)
    for axis, expected in zip("xy", (left * values).T, strict=False):
        np.testing.assert_allclose(np.abs(latent_map.points[axis][:500]), np.abs(expected), atol=1e-3)
    assert shown == pytest.approx((values[:2] ** 2).sum() / (values**2).sum(), abs=1e-4)


def test_novelty_is_the_distance_to_other_training_episodes(made):
    latent_map, latents, _ = made
    distances = cdist(latents, latents[500:])
    for episode in range(10, 30):
        distances[50 * episode : 50 * episode + 50, 50 * episode - 500 : 50 * episode - 450] = np.inf
    nearest = distances.min(1)
    np.testing.assert_allclose(latent_map.points["novelty"], nearest / np.quantile(nearest[500:], 0.95), atol=1e-3)
    assert latent_map.points["novelty"][45:50].min() > 1 > np.median(latent_map.points["novelty"][:10])


@pytest.mark.parametrize(("training", "episodes"), [(False, [0, 1, 2, 4, 5, 6, 7, 8, 9]), (True, range(10, 30))])
def test_neighbours_are_the_nearest_step_of_each_other_episode(made, training, episodes):
    latent_map, latents, _ = made
    place = latent_map.locate(episode=3, step=9)
    assert (place, latent_map.locate(episode=99, step=0)) == (152, None)
    distances = cdist(latents[[place]], latents)[0].reshape(30, 50)
    expected = sorted((distances[episode].min(), 50 * episode + distances[episode].argmin()) for episode in episodes)
    assert [point for point, _ in latent_map.neighbours(place, training=training, count=4)] == [
        point for _, point in expected[:4]
    ]
