"""What a stage measures: a build that a worker loads, or a server that it calls."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.files import digest
from evalkit.models.gguf_file import gguf_sha256
from evalkit.run import Run, failures
from evalkit.runtimes.build import Build
from evalkit.runtimes.endpoint import Endpoint, Launched, Spending
from evalkit.study import Study, Variant


@dataclass(frozen=True)
class Remote:
    """An endpoint, as it is handed to a worker."""

    variant: Variant
    spending: Spending | None

    @property
    def task(self) -> str:
        return self.variant.task or "generate"

    @property
    def key(self) -> str:
        """Good only within one run folder, since what a server runs can change."""
        served = {"endpoint", "model", "api", "task", "launch", "extra_body"}
        return digest(json.loads(self.variant.model_dump_json(include=served)))

    def connect(self) -> Endpoint:
        endpoint = Endpoint(self.variant, self.variant.task or "generate", self.spending)
        endpoint.probe()
        return endpoint


Target = Build | Remote


def _files(entries: dict[str, Any]) -> dict[str, str]:
    return {name: entry["build"]["path"] for name, entry in entries.items() if "build" in entry}


def twin_of(variant: Variant, entries: dict[str, Any]) -> str | None:
    """The in-process variant whose file a launched server is given: by its path, or as `{its name}`."""
    paths, words = _files(entries), variant.launch or []
    named = (name for word in words for name in paths if f"{{{name}}}" in word)
    given = (name for word in words for name, path in paths.items() if word.endswith(path))
    return next(named, None) or next(given, None)


def target_of(variant: Variant, run: Run) -> Target:
    entry = run.manifest["variants"][variant.name]
    if not variant.endpoint:
        build = Build.restore(entry["build"])
        path = Path(build.path)
        if not path.exists() or (path.is_file() and gguf_sha256(path) != entry["sha256"]):
            fate = "has changed or is damaged" if path.exists() else "is gone"
            raise InputError(f"{path}, the file of '{variant.name}', {fate}. Run the quantize stage again.")
        return build
    if words := variant.launch:
        for name, file in _files(run.manifest["variants"]).items():
            words = [word.replace(f"{{{name}}}", file) for word in words]
        variant = variant.model_copy(update={"launch": words})
    if not (prices := entry["usd_per_mtok"]):
        return Remote(variant, None)
    ledger = run.work / f"spent-{digest(variant.name)}.json"
    return Remote(variant, Spending(variant.max_spend_usd, prices[0], prices[1], ledger))


@contextlib.contextmanager
def running(target: Target, run: Run) -> Iterator[Launched | None]:
    """Keeps the target's server up for the block, if it is one that evalkit starts."""
    if isinstance(target, Remote) and target.variant.launch:
        folder = Path(run.manifest["request"]["folder"])
        log = run.path / "logs" / f"server-{target.key[:8]}.log"
        with Launched(target.variant, log, folder if folder.is_dir() else None) as server:
            yield server
    else:
        yield None


def ready_variants(study: Study, run: Run, stage: str) -> list[Variant]:
    ready = failures.ready(run, stage)
    return [variant for variant in study.variants if variant.name in ready]
