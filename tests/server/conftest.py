import pytest

from tests.server.serving import serving


@pytest.fixture
def client(engine):
    with serving(engine) as client:
        yield client
