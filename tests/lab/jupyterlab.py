"""A JupyterLab of a test's own, on loopback, used through a browser as a person would."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys

from playwright.sync_api import expect

from tests.commands import until

PATIENCE_S = 240
OPTIONS = [
    "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]  # fmt: skip
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # so that cells out of sight are in the page
    "apputils-extension/notification": {"fetchNews": "false"},
}


class Lab:
    def __init__(self, browser, url, token):
        self._browser, self._url, self._token = browser, url, token
        self.page = None

    def open(self, notebook):
        """With a kernel of its own."""
        if self.page:
            self.page.close()
        self.page = self._browser.new_page(viewport={"width": 1400, "height": 2600})
        self.page.set_default_timeout(PATIENCE_S * 1000)
        self.page.goto(
            f"{self._url}lab/workspaces/{secrets.token_hex(4)}/tree/{notebook}?token={self._token}"
        )
        self.page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        return self.page

    def cell(self, text):
        return (
            self.page.locator(".jp-CodeCell").filter(has=self.page.locator(".jp-Editor", has_text=text)).first
        )

    def retype(self, cell, source):
        cell.locator(".cm-content").click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(source)

    def add_below(self, cell, source):
        cell.locator(".cm-content").click()
        self.page.keyboard.press("Escape")
        count = self.page.locator(".jp-Cell").count()
        self.page.keyboard.press("b")
        expect(self.page.locator(".jp-Cell")).to_have_count(count + 1)
        self.retype(self.page.locator(".jp-Cell.jp-mod-active"), source)

    def run_all(self):
        last = self.page.locator(".jp-CodeCell .jp-InputPrompt").last
        before = last.inner_text()
        self.page.get_by_role("menuitem", name="Run", exact=True).click()
        self.page.locator(".lm-Menu [data-command='runmenu:run-all']").click()
        errors = self.page.locator("[data-mime-type='application/vnd.jupyter.stderr']")
        done = last.filter(has_text=re.compile(r"\d")).filter(has_not_text=before or "never")
        done.or_(errors).first.wait_for()
        assert errors.all_inner_texts() == []

    def outputs(self):
        return " ".join(self.page.locator(".jp-OutputArea-output").all_inner_texts())


@contextlib.contextmanager
def jupyterlab(project, browser):
    home = project / ".jupyter"
    for name, settings in SETTINGS.items():
        file = home / "lab" / "user-settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    folders = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"), str(home))
    environment = os.environ | folders | {"JUPYTER_TOKEN": secrets.token_hex()}
    with (home / "lab.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *OPTIONS]
        server = subprocess.Popen(command, cwd=project, env=environment, stdout=log, stderr=log)
    try:
        started, said = home / f"jpserver-{server.pid}.json", (home / "lab.log").read_text
        until(
            lambda: server.poll() is not None or ("is running at" in said() and started.exists()), PATIENCE_S
        )
        assert server.poll() is None, said()
        details = json.loads(started.read_text())
        yield Lab(browser, details["url"], details["token"])
    finally:
        server.terminate()
        server.wait(60)
