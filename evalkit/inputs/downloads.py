"""A price list at an https address, kept in the cache with the day that it was fetched."""

import datetime
import http.client
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from evalkit.core.errors import InputError
from evalkit.core.files import atomic, cache_dir, digest

FOLDER = "prices"
_FRESH_S, _MOST_BYTES, _MOST_S = 86_400, 100 * 10**6, 60


class _OnlyToHttps(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *given: Any) -> urllib.request.Request | None:
        return super().redirect_request(*given) if given[-1].startswith("https://") else None


def is_address(location: str) -> bool:
    return location.startswith("https://")


def cached_copy(address: str) -> Path:
    """It keeps the last two parts of the path, since SkyPilot's ids begin with their folder's name."""
    parts = [part for part in PurePosixPath(urlsplit(address).path).parts if part.strip("./")]
    return cache_dir(FOLDER).joinpath(digest(address), *(parts[-2:] or ["prices"]))


def fetched_on(address: str) -> datetime.date:
    return datetime.date.fromtimestamp(cached_copy(address).stat().st_mtime)


def _download(address: str, target: Path) -> None:
    deadline = time.monotonic() + _MOST_S
    with (
        urllib.request.build_opener(_OnlyToHttps).open(address, timeout=20) as response,
        target.open("wb") as file,
    ):
        while file.write(response.read1(2**20)):
            if file.tell() > _MOST_BYTES or time.monotonic() > deadline:
                raise OSError(f"it is over {_MOST_BYTES // 10**6} MB, or takes over {_MOST_S} s")
        if response.length:
            raise OSError("the download broke off")


def refresh(address: str, check: Callable[[Path], object]) -> list[str]:
    """Fetch it, unless the copy is under a day old. One that `check` refuses replaces nothing. Returns notes."""
    copy = cached_copy(address)
    if copy.exists() and time.time() - copy.stat().st_mtime < _FRESH_S:
        return []
    try:
        with atomic(copy) as partial:
            _download(address, partial)
            check(partial)
    except (OSError, http.client.HTTPException, InputError) as error:
        why = "it is no price list" if isinstance(error, InputError) else getattr(error, "reason", error)
        if not copy.exists():
            raise InputError(f"price_lists: {address} could not be fetched ({why}).") from None
        return [f"{address} could not be fetched ({why}), so its prices are those of {fetched_on(address)}."]
    return []
