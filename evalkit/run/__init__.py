"""The run folder. Stages talk to each other only through it."""

from evalkit.run.folder import FORMAT_VERSION, SETTLED_VARIABLE, TABLES, Folder, Note, Run
from evalkit.run.manifest import Manifest

__all__ = ["FORMAT_VERSION", "SETTLED_VARIABLE", "TABLES", "Folder", "Manifest", "Note", "Run"]
