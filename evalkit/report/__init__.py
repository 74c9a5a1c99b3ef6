"""Stage 5: what a run found, for people to read. It needs only the run folder."""

from evalkit.report.deployment import server_command
from evalkit.report.doubts import ranked_warnings
from evalkit.report.page import export
from evalkit.report.results import Results
from evalkit.report.sections import Report

__all__ = ["Report", "Results", "export", "ranked_warnings", "server_command"]
