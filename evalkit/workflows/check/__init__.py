"""All that can be known about a study before any weights load."""

from evalkit.workflows.check.validation import Checked, token_prices, validate

__all__ = ["Checked", "token_prices", "validate"]
