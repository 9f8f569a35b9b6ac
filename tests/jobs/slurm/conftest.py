import pytest

from tests.support import slurm


def pytest_collection_modifyitems(items):
    """Sends all tests that use Slurm to one of pytest's processes, so that only one is started."""
    for item in items:
        if "running_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("slurm"))


@pytest.fixture(scope="session")
def running_cluster():
    if obstacle := slurm.obstacle():
        pytest.skip(obstacle)
    with slurm.cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, home, monkeypatch):
    for name, value in running_cluster.variables.items():
        monkeypatch.setenv(name, value)
    yield running_cluster
    running_cluster.clear()
