import pytest

from tests.client.fake_triton import FakeTriton, running_gateway


@pytest.fixture(scope="session")
def fake_server():
    with FakeTriton() as server:
        yield server


@pytest.fixture
def triton(fake_server):
    fake_server.reset()
    yield fake_server
    fake_server.release.set()


@pytest.fixture(scope="session")
def http(fake_server):
    """A connection to a real gateway process in front of the fake."""
    with running_gateway(fake_server.url) as (_, connection):
        yield connection


@pytest.fixture(scope="session")
def api(http):
    """The official client, made to check every reply against its own types."""
    import openai

    url = str(http.base_url.join("/v1"))
    with openai.OpenAI(
        base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True
    ) as api:
        yield api
