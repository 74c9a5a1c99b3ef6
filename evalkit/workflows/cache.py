"""Listing and pruning the user's cache. All that it holds can be made again."""

import contextlib
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from evalkit.core import host
from evalkit.core.files import cache_dir, locked
from evalkit.inputs import downloads
from evalkit.study import stored


class Area(NamedTuple):
    holds: str
    names: str  # of its entries; anything else in its folder may be the user's, and is left alone


_KEY = "[0-9a-f]{24}"
AREAS = {
    "gguf": Area("converted and quantized models", rf"{_KEY}-\w+\.gguf"),
    "onnx": Area("models exported for ONNX Runtime and OpenVINO", _KEY),
    "examples": Area("built-in sets and models", _KEY),
    "states": Area("references' token distributions", _KEY),
    "scores": Area("scored items", _KEY),
    "tokens": Area("tokenized texts", rf"{_KEY}\.npz"),
    "checks": Area("conversion checks", rf"{_KEY}\.json"),
    "charts": Area("drawn charts", rf"{_KEY}\.json"),
    "hashes": Area("hashes of large files", _KEY),
    stored.FOLDER: Area("tables and functions given in Python; runs keep copies", stored.NAMES),
    downloads.FOLDER: Area("price lists from https addresses", _KEY),
    "received": Area("files that a Ray run sent to this node", _KEY),
    "scratch": Area("leftovers of conversions", r"tmp\w{8}"),
    "converter": Area("llama.cpp's converter, never pruned", r"[\d.]+\.zip"),  # only a network brings it back
}


class CacheEntry(NamedTuple):
    area: str
    name: str
    paths: list[Path]  # the file or folder, its seal, and what an interrupted write left
    size_bytes: int
    used_at: float


def root() -> Path:
    return cache_dir("locks").parent


def in_use() -> contextlib.AbstractContextManager[None]:
    """Held for a whole run, which needs its files also between the turns that it takes at the CPU."""
    return locked(cache_dir("locks") / "cache", shared=True)


def entries() -> list[CacheEntry]:
    found = []
    for area, (_, names) in AREAS.items():
        groups = defaultdict(list)
        for path in sorted((root() / area).glob("*")):
            if match := re.fullmatch(rf"({names})(?:\.sha256)?|\.({names})\..*partial", path.name):
                groups[match[1] or match[2]].append(path)
        for name, paths in groups.items():
            with contextlib.suppress(FileNotFoundError):  # a run has just renamed it
                found.append(_entry(area, name, paths))
    return found


def _entry(area: str, name: str, paths: list[Path]) -> CacheEntry:
    inside = [each for path in paths if path.is_dir() and not path.is_symlink() for each in path.rglob("*")]
    stats = {path: path.lstat() for path in [*paths, *inside]}
    files = [stat for path, stat in stats.items() if not path.is_dir()]
    times = [stat.st_mtime for stat in stats.values()]
    if area == "hashes":  # the others are touched when they are used
        times += [stat.st_atime for stat in files]
    return CacheEntry(area, name, paths, sum(stat.st_size for stat in files), max(times))


def prune(unused_s: float, on_wait: Callable[[], object] = lambda: None) -> list[CacheEntry]:
    """Remove what has not been used for so long, once no run is in progress. Returns what was removed."""
    cutoff = time.time() - unused_s  # before any wait, so that what a run uses meanwhile stays
    with locked(cache_dir("locks") / "cache", on_wait=on_wait), host.cpu_turn(alone=True):
        return list(_remove_older(cutoff))


def _remove_older(cutoff: float) -> Iterator[CacheEntry]:
    for entry in entries():
        if entry.area == "converter" or entry.used_at > cutoff:
            continue
        lock = root() / entry.area / f".{entry.name}.lock"  # files.cached_file holds it while it writes
        with locked(lock) if lock.exists() else contextlib.nullcontext():
            paths = [path for path in entry.paths if path.exists()]
            if paths != entry.paths or _entry(entry.area, entry.name, paths).used_at > cutoff:
                continue
            for path in paths:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        yield entry
