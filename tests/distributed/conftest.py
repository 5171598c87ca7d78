import pytest

from support.pool import Pool, in_group, make_group

pytest.register_assert_rewrite("ordering", "splitting")


@pytest.fixture(scope="session")
def pool():
    """Eight ranks. Tests for two and four use its aligned groups."""
    ranks = Pool(8)
    yield ranks
    ranks.close()


@pytest.fixture
def among(pool):
    """Runs `function(group, ...)` on the ranks of one group of a given size."""

    def run(size, function, *args):
        pool.run(make_group, size)
        return pool.run(in_group, size, function, *args, ranks=size)

    return run


@pytest.fixture
def pair():
    """Two ranks that a test may ruin."""
    ranks = Pool(2)
    yield ranks
    ranks.close()
