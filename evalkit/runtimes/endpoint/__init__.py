"""Any OpenAI-compatible server as a runtime."""

from evalkit.runtimes.endpoint.client import Endpoint
from evalkit.runtimes.endpoint.failover import failover_drill
from evalkit.runtimes.endpoint.launch import Launched
from evalkit.runtimes.endpoint.spending import Spending

__all__ = ["Endpoint", "Launched", "Spending", "failover_drill"]
