"""Stage 5: what a run found, for people to read. It needs only the run folder."""

from evalkit.report.export import export
from evalkit.report.page import Report
from evalkit.report.results import Results
from evalkit.report.sections.deployment import server_command
from evalkit.report.sections.warnings import ranked_warnings

__all__ = ["Report", "Results", "export", "ranked_warnings", "server_command"]
