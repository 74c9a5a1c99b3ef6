import psutil
import pytest

from evalkit.core.errors import StageError
from evalkit.runtimes import worker


def test_a_native_abort_becomes_an_error_with_its_last_words():
    results = worker.stream("tests.runtimes.tasks:abort")
    next(results)
    with pytest.raises(StageError, match=r"SIGABRT.*GGML_ASSERT"):
        next(results)


def test_a_build_for_another_cpu_is_named_with_the_line_that_mends_it():
    with pytest.raises(StageError, match=r"SIGILL.*another CPU.*--no-cache-dir.*llama-cpp-python==\d"):
        list(worker.stream("tests.runtimes.tasks:meet_an_unknown_instruction"))


def test_a_worker_that_hangs_is_stopped(monkeypatch):
    results = worker.stream("tests.runtimes.tasks:hang")
    pid = next(results)
    monkeypatch.setenv(worker.TIMEOUT_VARIABLE, "0.5")
    with pytest.raises(StageError, match="hung"):
        next(results)
    assert not psutil.pid_exists(pid)


def test_interrupting_the_caller_ends_the_worker():
    results = worker.stream("tests.runtimes.tasks:hang")
    pid = next(results)
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt)
    assert not psutil.pid_exists(pid)
