"""An endpoint's API key, which goes to its server and nowhere else."""

import os

from pydantic import SecretStr

from evalkit.core.errors import InputError
from evalkit.study import Variant


def read_key(variant: Variant) -> SecretStr:
    """Empty where the variant names no variable."""
    if variant.api_key_env is None:
        return SecretStr("")
    key = SecretStr(os.environ.get(variant.api_key_env, "").strip())
    place = f"Variant '{variant.name}': the environment variable {variant.api_key_env} ('api_key_env')"
    if not key:
        raise InputError(f"{place} is not set. Export the API key under that name.")
    if not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
        raise InputError(f"{place} holds a line break or another character that no key has. Set it again.")
    return key


def redact(text: str, key: SecretStr) -> str:
    """Servers quote the key in errors and logs, and those end up in the run folder."""
    return text.replace(key.get_secret_value(), "[API key]") if key else text
