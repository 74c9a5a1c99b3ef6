import traceback

import pytest

from evalkit.core.errors import InputError, StageError
from evalkit.runtimes.endpoint.keys import read_key
from evalkit.study import Variant
from tests.mock_server import MockServer

KEY = "sk-test-0123456789"


@pytest.fixture
def endpoint(connect, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY + "\n")
    return connect(api_key_env="TEST_KEY")


@pytest.mark.parametrize("value", [None, "", "sk-one\nsk-two"])
def test_a_missing_or_broken_key_is_an_input_error(mock, monkeypatch, value):
    monkeypatch.delenv("TEST_KEY", raising=False)
    if value is not None:
        monkeypatch.setenv("TEST_KEY", value)
    with pytest.raises(InputError, match="TEST_KEY") as caught:
        read_key(Variant.model_validate({"endpoint": mock.url, "api_key_env": "TEST_KEY"}))
    assert "sk-" not in str(caught.value)


def test_the_key_is_sent_and_is_removed_from_answers(mock, endpoint):
    mock.behaviour.key, mock.behaviour.answer = KEY, f"You sent {KEY}"
    assert endpoint.generate(["?"], 50, [])[0].output == "You sent [API key]"


@pytest.mark.parametrize("status", [400, 401, 404, 500])
def test_an_error_that_quotes_the_key_does_not_carry_it(mock, endpoint, status, caplog):
    caplog.set_level("DEBUG")
    mock.behaviour.statuses = [status] * 20
    with pytest.raises(StageError, match=f"HTTP {status}") as caught:
        endpoint.generate(["?"], 5, [])
    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert KEY not in "".join(report.format()) + caplog.text + repr(vars(endpoint))


def test_timings_do_not_carry_the_key(mock, endpoint, requests):
    endpoint.probe()
    mock.behaviour.statuses, mock.behaviour.stream_fault = [500], "error"
    trial = endpoint.serve(requests(2), concurrency=1, send_s=30, limit_s=30)
    assert all("[API key]" in timing.error for timing in trial.timings)
    assert KEY not in repr((trial, endpoint.notes))


def test_a_redirect_is_not_followed(mock, endpoint):
    with MockServer() as elsewhere:
        mock.behaviour.redirect_to = f"{elsewhere.url}/chat/completions"
        with pytest.raises(StageError, match="redirects are not followed"):
            endpoint.generate(["?"], 5, [])
    assert elsewhere.received == []
