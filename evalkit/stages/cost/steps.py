"""The cost stage as steps that a notebook takes one by one."""

import pandas as pd

from evalkit.run import Run
from evalkit.stages.cost.capacity.builds import read_builds
from evalkit.stages.cost.decision import evidence
from evalkit.stages.cost.decision.table import cost_table
from evalkit.stages.cost.stage import assess_run, save
from evalkit.study import Study


class Costing:
    """Only `decide` writes. The other steps show what it rests on."""

    def __init__(self, study: Study, run: Run) -> None:
        self.study, self.run = study, run
        self._builds = read_builds(study, run)
        self._outcomes = assess_run(study, run, self._builds)

    def traffic(self) -> pd.DataFrame:
        names = ("mean_rps", "peak_rps", "requests_per_month")
        return pd.DataFrame([{name: getattr(self._outcomes[0].workload, name) for name in names}])

    def predicted_against_measured(self) -> pd.DataFrame:
        return evidence.predicted_against_measured(self._builds)

    def memory_fit(self) -> pd.DataFrame:
        return evidence.memory_fit([outcome.candidate for outcome in self._outcomes])

    def price(self) -> pd.DataFrame:
        """Each candidate's replicas, cost and verdict."""
        shown = ["candidate", "replicas", "utilization", "usd_per_month", "usd_per_1k_requests", "evidence"]
        return cost_table(self._outcomes)[[*shown, "verdict", "reason"]]

    def decide(self) -> str:
        """Write cost.csv and decision.json, and return the decision in a sentence."""
        return str(save(self.study, self.run, self._builds, self._outcomes).summary["reason"])
