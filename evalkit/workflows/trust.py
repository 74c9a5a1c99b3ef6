"""A run folder is data: what it holds or names is run only if this user made it, or says to trust it.

A run is sealed with a key that only its maker has. The seal covers the folder's place, its study and its links,
so it can be neither made up nor carried over to another folder.
"""

import hmac
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from evalkit.core.errors import InputError
from evalkit.core.files import atomic, cache_dir, locked
from evalkit.run import Run, services
from evalkit.study import Study, build_study
from evalkit.study.services import service_content
from evalkit.study.sets import metric_of
from evalkit.study.stored import FOLDER
from evalkit.study.variants import reader_of
from evalkit.workflows.as_run import as_run

CURE = "If you trust it, add --trust, or trust=True in Python."
_WRITTEN_INTO = ("notebooks", "logs", ".work", "pinned")  # every other file is replaced, never opened


def _key() -> bytes:
    try:
        return _key_in(platformdirs.user_state_path("evalkit"))
    except OSError:  # a container may have no home to write to
        return _key_in(cache_dir("keys") / str(os.getuid()))


def _key_in(folder: Path) -> bytes:
    file = folder / "seal.key"
    if not file.exists():
        with locked(folder / "lock"):
            if not file.exists():
                with atomic(file) as partial:
                    partial.touch(0o600)
                    partial.write_text(secrets.token_hex(32))
    return file.read_bytes()


def _links(run: Run) -> dict[str, str]:
    """The symbolic links through which a write could leave the folder, each with its target."""
    roots = [run.path / name for name in _WRITTEN_INTO]
    inside = (path for root in roots if not root.is_symlink() for path in root.rglob("*"))
    replaced_in = [run.path / "records", run.path / FOLDER, as_run(run).path]
    replaced_in += [run.path / services.FOLDER, *run.path.glob(f"{services.FOLDER}/*")]
    found = (path for path in (*replaced_in, *roots, *inside) if path.is_symlink())
    return {str(path.relative_to(run.path)): str(path.readlink()) for path in found}


def _signature(run: Run) -> str:
    info = run.info
    covered = [str(run.path.resolve()), info.request.dump() or None, info.study, _links(run)]
    covered += [info.own_notebook] if info.own_notebook else []
    return hmac.new(_key(), json.dumps(covered, sort_keys=True).encode(), "sha256").hexdigest()


def seal(run: Run) -> None:
    """Mark the run, as it is now, as this user's own."""
    run.update_manifest(seal=_signature(run))


def _is_sealed(run: Run) -> bool:
    return (stored := run.info.seal) is not None and stored == _signature(run)


def _builds_follow_the_study(run: Run) -> bool:
    """Stages write the builds after the seal is set, so those must not ask for code that the study does not."""
    info = run.info
    study = info.study or {}

    def is_inside(path: str) -> bool:
        return Path(path).is_absolute() and Path(path).resolve().is_relative_to(run.path.resolve())

    holds_its_model = any(is_inside(variant.get("model", "")) for variant in study.get("variants", ()))
    for variants in (info.variants, *(origin.variants or {} for origin in (info.merged or {}).values())):
        for entry in variants.values():
            if entry.build and entry.build.trust_remote_code and not study.get("trust_remote_code"):
                return False
            paths = [part.path for part in (entry.build, entry.tokenizer) if part]
            paths += [entry.build.folder] if entry.build else []
            if not holds_its_model and any(map(is_inside, paths)):
                return False
    return True


def is_own(run: Run) -> bool:
    return _is_sealed(run) and _builds_follow_the_study(run)


def stray_links(run: Run) -> list[str]:
    """Those that this user has not vouched for."""
    links = _links(run)
    return sorted(links) if links and not _is_sealed(run) else []


def refuse_links(run: Run) -> None:
    """Before anything is written to the folder."""
    if links := stray_links(run):
        raise InputError(
            f"{run.path / links[0]} is a link, so a write could land outside the run folder. Remove it. {CURE}"
        )


def pickled(models: Iterable[str | None]) -> Iterator[str]:
    from evalkit.models.source import describe, gguf_choices

    for model in filter(None, dict.fromkeys(models)):
        checkpoint = not (reader_of(model) or gguf_choices(model))
        if checkpoint and any(file.endswith(".bin") for file in describe(model).weights):
            yield f"the pickled weights of {model}"


def named_code(study: Study) -> Iterator[str]:
    """What measuring the study would run, or send away. Models come last, since those have to be looked up."""
    from evalkit.runtimes.runtime import runtime_of

    for name in study.services:
        yield from named_code(build_study(service_content(study, name)))
    for variant in study.variants:
        yield from runtime_of(variant).named_code(variant)
    for spec in study.sets:
        yield from (f"the module {name}" for name in study.metrics_of(spec) if metric_of(name).outside)
        for named in spec.functions.values():
            yield f"the function {named.function}, in {Path(named.file).name}"
    if study.trust_remote_code:
        yield "a model's own code (trust_remote_code)"
    if study.llama_cpp_source:
        yield f"the converter in {study.llama_cpp_source}"
    yield from pickled([study.model, *(variant.model for variant in study.variants if variant.takes_model)])


def refuse_code(run: Run, found: Iterable[str]) -> None:
    """`found` is what the folder would have run. It is looked at only if the folder is not this user's own."""
    if not is_own(run) and (code := next(iter(found), None)):
        raise InputError(f"{run.path} is not known as a run that you made there, and it names {code}. {CURE}")


def enclosing_run(file: Path) -> Run | None:
    """The run folder that a study file came in, as resolved.yaml does."""
    for run in map(Run, file.parents):
        try:
            if {"format_version", "study"} <= run.manifest.keys():
                return run
        except (InputError, OSError):  # some other program's manifest.json
            continue
    return None
