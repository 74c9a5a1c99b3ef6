"""The files that start the server. A user's text goes only into start.sh, and there only in quotes."""

import importlib.metadata
import math
import re
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

import jinja2
from packaging.requirements import Requirement

from evalkit.report.sections.deployment import as_lines
from evalkit.runtimes.runtime import installed_version
from evalkit.workflows.export.plan import Plan
from evalkit.workflows.serve.choice import SPARE_BYTES, Chosen
from evalkit.workflows.serve.exported import runs_code

_PACKAGE = "inference-evalkit"
_SOURCE = Path(__file__).parents[2]


def write(plan: Plan, folder: Path) -> None:
    if not (plan.chosen or plan.command):
        return
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    templates = jinja2.Environment(
        loader=loader, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    files = {"start.sh": "start.sh", f"{plan.slug}.service": "unit.service"}
    if chosen := plan.chosen:
        _write_server(chosen, folder)
        if chosen.build.device != "metal":  # no container reaches an Apple GPU
            files |= {name: name for name in ("compose.yaml", "Dockerfile", "nginx.conf")}
            files |= {".dockerignore": "dockerignore"}
    values = {"slug": plan.slug} | (_served(plan, chosen) if chosen else _launched(plan.command))
    for name, template in files.items():
        (folder / name).write_text(templates.get_template(f"{template}.j2").render(values), encoding="utf-8")
    (folder / "start.sh").chmod(0o755)


def _launched(words: list[str]) -> dict[str, object]:
    program = '"$python"' if words[0] == "python" else shlex.quote(words[0])
    return {"launch": f"{program} {shlex.join(words[1:])}"}


def _served(plan: Plan, chosen: Chosen) -> dict[str, object]:
    options = [f"--prompt={plan.applied}"] if plan.applied else []
    options += ["--trust"] if runs_code(chosen.build, list(plan.files)) else []
    versions = plan.data.info.versions.get(chosen.machine, {})
    llama_cpp = _version(versions.get("llama-cpp-python")) or installed_version("llama-cpp-python")
    return {
        "launch": "",
        "llama_server": as_lines(plan.command),
        "options": "".join(f" {shlex.quote(option)}" for option in options),
        "replicas": plan.replicas,
        "cuda": chosen.build.device == "cuda",
        "gpus": chosen.build.gpus_per_replica,
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "llama_cpp": llama_cpp,
        "memory_mb": math.ceil((chosen.needs_bytes["memory"] + SPARE_BYTES) / 1e6),
        "threads": max(chosen.threads),
    }


def _version(text: str | None) -> str | None:
    """A run folder is data, and this goes into a command. A local suffix such as +cpu is no index's."""
    return found[0] if (found := re.match(r"\d[\w.]*", text or "", re.ASCII)) else None


def _write_server(chosen: Chosen, folder: Path) -> None:
    """evalkit's own source, so that the engine which serves is the one that was timed."""
    ignored = shutil.ignore_patterns("__pycache__", "notebooks", "params")
    target = folder / "server" / "evalkit"
    shutil.copytree(_SOURCE, target, ignore=ignored, copy_function=shutil.copyfile)
    for each in (target, *filter(Path.is_dir, target.rglob("*"))):  # an installed copy may be read-only
        each.chmod(0o755)
    extras = {chosen.build.runtime.extra}
    extras |= {"tables"} if chosen.build.kind.tabular else set()
    extras |= (
        {"quantized"} if chosen.build.runtime.name == "transformers" and _is_quantized(chosen) else set()
    )
    lines = sorted({line for extra in extras | {""} for line in _requirements(extra)}, key=str.lower)
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in lines))


def _is_quantized(chosen: Chosen) -> bool:
    return chosen.build.runtime.precisions.get(chosen.build.precision, 16) < 16


def _declared(extra: str) -> list[str]:
    """A checkout's own list, since what pip recorded of it goes stale."""
    if (file := _SOURCE.with_name("pyproject.toml")).is_file():
        project = tomllib.loads(file.read_text(encoding="utf-8")).get("project", {})
        if project.get("name") == _PACKAGE:
            return project["optional-dependencies"][extra] if extra else project["dependencies"]
    return importlib.metadata.requires(_PACKAGE) or []


def _requirements(extra: str) -> Iterator[str]:
    """Each at the version that is installed."""
    for wanted in map(Requirement, _declared(extra)):
        if wanted.name != _PACKAGE and (not wanted.marker or wanted.marker.evaluate({"extra": extra})):
            version = _version(installed_version(wanted.name))
            yield f"{wanted.name}=={version}" if version else f"{wanted.name}{wanted.specifier}"
