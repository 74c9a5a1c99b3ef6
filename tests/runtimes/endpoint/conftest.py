from contextlib import ExitStack

import pytest

from evalkit.runtimes.endpoint import connection
from evalkit.runtimes.endpoint.client import Endpoint
from evalkit.runtimes.protocols import Request
from evalkit.study import Variant
from tests.mock_server import MockServer


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(connection, "BACKOFF_S", (0.001,) * 3)


@pytest.fixture
def mock():
    with MockServer() as server:
        yield server


@pytest.fixture
def connect(mock):
    """Opens an Endpoint on the mock; keywords are the variant's keys."""
    with ExitStack() as stack:

        def connect(task="generate", budget=None, **keys):
            variant = Variant.model_validate({"endpoint": mock.url, "model": "mock", **keys})
            return stack.enter_context(Endpoint(variant, task, budget))

        yield connect


@pytest.fixture(scope="session")
def requests():
    def requests(count, output_tokens=8, every_s=0.0):
        return [Request(f"{at} is a number", 99, output_tokens, at * every_s) for at in range(count)]

    return requests
