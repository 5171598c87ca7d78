import pytest

pytest.register_assert_rewrite("splitting")

from pool import Pool  # noqa: E402


@pytest.fixture(scope="session")
def pool():
    """Eight ranks. Tests for two and four use its aligned groups."""
    ranks = Pool(8)
    yield ranks
    ranks.close()


@pytest.fixture
def pair():
    """Two ranks that a test may ruin."""
    ranks = Pool(2)
    yield ranks
    ranks.close()
