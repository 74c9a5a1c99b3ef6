"""The machines that Terraform describes. Nothing is run or downloaded, and no other field is kept."""

import json
import os
import subprocess
import sys
from pathlib import Path

from evalkit.core.errors import InputError
from evalkit.core.text_files import read_text, unfenced
from evalkit.inputs.terraform.machines import Machines, Stack, stack_of
from evalkit.inputs.terraform.plans import resources_in

__all__ = ["Machines", "Stack", "read_terraform"]

_MOST_S = 30
_GIVE = "Give a folder of .tf files, or the JSON of 'terraform show -json'."


def read_terraform(path: Path) -> Stack:
    if path.name.endswith((".tf", ".tf.json")) and path.is_file():  # its variables are in the files beside it
        path = path.parent
    if path.is_dir():
        return _read_folder(path)
    if path.is_file() and path.read_bytes()[:2] == b"PK":
        raise InputError(f"{path}: this is a binary plan. Give the output of 'terraform show -json' on it.")
    try:
        return stack_of(*resources_in(json.loads(unfenced(read_text(path)))))
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
    ):  # their words may quote a secret
        raise InputError(f"{path}: not a Terraform plan or state. {_GIVE}") from None


def _read_folder(folder: Path) -> Stack:
    """In a process of its own, since the parser is native code, and a `count` can be as large as it likes."""
    if not any(any(folder.glob(pattern)) for pattern in ("*.tf", "*.tf.json")):
        inner = sorted({str(file.parent.relative_to(folder)) for file in folder.glob("*/*.tf")})
        raise InputError(
            f"{folder}: has no .tf file. " + (f"These do: {', '.join(inner[:5])}." if inner else _GIVE)
        )
    command = [sys.executable, "-P", "-m", f"{__name__}.folders", str(folder)]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            timeout=_MOST_S,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{folder}: not read within {_MOST_S} s. Give the JSON of 'terraform show -json'."
        ) from None
    if done.returncode:
        why = done.stdout.decode(errors="replace").strip() or "the parser failed on it"
        raise InputError(
            f"{folder}: {why}. Check it with 'terraform validate', or give 'terraform show -json'."
        )
    return Stack.model_validate_json(done.stdout.splitlines()[-1])
