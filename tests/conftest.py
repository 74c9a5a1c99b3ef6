import contextlib
import os
import shutil
import signal
from pathlib import Path

import pytest

from evalkit.runtimes import worker
from evalkit.runtimes.llamacpp import converter
from tests import in_process, tiny

# Tests run side by side, and a thread that spins while it waits would take the core from another test.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
# A shell's background job ignores Ctrl-C, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOWEST = ("test_known_figures", "test_faults", "test_ray", "test_pipeline", "test_jupyterlab")
SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--renew-records", action="store_true", help="Write tests/recorded/records anew.")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """The slowest files start first, so that both processes end at about the same time."""
    for item in items:
        if item.get_closest_marker("real_model") or {"tiny_model", "browser"} & set(item.fixturenames):
            item.add_marker("slow")
    items.sort(key=lambda item: item.path.stem not in SLOWEST)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data sets are not beside this checkout, in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory):
    """No result comes from an earlier test run. Only the converter's download is kept, if it is there."""
    users = converter.cache_dir("converter")
    folder = tmp_path_factory.mktemp("cache")
    shutil.copytree(users, folder / "converter")
    os.environ["EVALKIT_CACHE"] = str(folder)
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))  # for the key that seals runs
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def no_kernel(monkeypatch):
    """The notebooks' cells run in this process."""
    monkeypatch.setattr("evalkit.workflows.kernel.execute", in_process.execute)


@pytest.fixture
def no_pictures(monkeypatch):
    """A chart keeps its sentence, and is not drawn, which is most of a report's time."""
    monkeypatch.setattr("evalkit.report.drawing.svg_address", lambda *_: "data:,")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.make_language_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_gguf(tiny_model):
    target = tiny_model.with_name("tiny-f16.gguf")
    worker.call(
        "evalkit.runtimes.llamacpp.converter:convert",
        converter=converter.locate(None),
        checkpoint=tiny_model,
        target=target,
        precision="f16",
        trust_remote_code=False,
    )
    return target


@pytest.fixture(scope="module")
def browser():
    """For one module only: while it lives, Playwright holds the thread's event loop."""
    if not (
        chromium := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        yield launched
        launched.close()


@pytest.fixture(scope="session", autouse=True)
def away_from_the_checkout(tmp_path_factory):
    """Opening a stage notes it in the project's outputs/, which must not be the developer's own."""
    with contextlib.chdir(tmp_path_factory.mktemp("project")):
        yield
