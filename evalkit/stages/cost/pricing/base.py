"""What every kind of offer answers. A cost that cannot be known is NaN."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from evalkit.core.findings import Finding
from evalkit.core.stats import UNKNOWN, Interval
from evalkit.stages.cost.capacity.autoscaling import Terms
from evalkit.stages.cost.capacity.engines import ContextLimit, Floats, Ints
from evalkit.stages.cost.capacity.sizing import ColdStarts, Fleet
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.study import Offer
from evalkit.study.fields import Settings


class BilledTokens(NamedTuple):
    """A hosted endpoint's own token counts on answers of natural length."""

    input_tokens: Ints | None  # None where the workload's are not those of the prompts
    output_tokens: Ints


@dataclass(frozen=True, eq=False)
class Pricing(ABC):
    """An offer, with what its bill needs to know of the variant on it."""

    label: ClassVar[str]  # names the kind to a reader; a hosted API "is paid" so
    terms: ClassVar[type[Settings]]  # what its key in PRICINGS holds, unless that is a field of `Offer`
    keys: ClassVar[tuple[str, ...]]  # all that its bill reads
    price_keys: ClassVar[tuple[str, ...]]  # those that replace the price of a price list
    hosted: ClassVar[bool] = False  # others run it: it has no replicas or memory, and its latency is as timed

    offer: Offer
    cold_start_s: float
    context: ContextLimit
    usage: BilledTokens | None

    @abstractmethod
    def monthly(self, fleet: Fleet | None, traffic: Traffic) -> Interval:
        """The bill in dollars. There is no fleet for a hosted API, or where its size is unknown."""

    @abstractmethod
    def fields(self) -> dict[str, tuple[str, str]]:
        """The prices that a reader may change, by their key in the offer: a label, and the value as written."""

    @property
    def basis(self) -> str | None:
        """`price_basis` in cost.csv."""
        return self.label

    @property
    def exact(self) -> bool:
        """A hosted API's bill follows lengths that vary, even where it has no range."""
        return not self.hosted

    @property
    def interruptible(self) -> bool:
        """Whether its machines can be taken away at any time."""
        return False

    @property
    def scales(self) -> Terms | None:
        """Where its fleet follows the load."""
        return None

    @property
    def usd_per_mtok(self) -> tuple[float | None, float | None] | None:
        """For input and output, where measuring it costs money too."""
        return None

    def always_on_usd(self, machines: float) -> Interval:
        """A month of machines that never stop."""
        return UNKNOWN

    def billed_machines(self, fleet: Fleet, traffic: Traffic) -> Interval:
        """Machine-months on the bill for a month."""
        return Interval(fleet.machines, fleet.machines, fleet.machines)

    def cold_starts(self, fleet: Fleet | None, traffic: Traffic) -> ColdStarts | None:
        """None where no request ever waits for a machine to start."""
        return None

    def caveats(self, fleet: Fleet | None, traffic: Traffic) -> list[Finding]:
        """What a reader should know before trusting the bill."""
        return []

    def yearly_usd(
        self, monthly_usd: Sequence[float], fleets: Sequence[Fleet | None], end: float, replaced: bool = True
    ) -> Floats:
        """Each year's spending, from its monthly bill and its fleet.

        Those are at the low `end` of their range for 0, at the high end for 1, and the likely ones for 0.5.
        """
        return 12 * np.array(monthly_usd)

    def tokens_per_request(self, traffic: Traffic) -> tuple[Floats, Floats]:
        """Input and output tokens: a hosted endpoint's own counts if there are any, else the traffic's mean."""
        lengths, served = traffic.lengths, traffic.lengths.served(self.context)
        inputs, outputs = np.array([served.input_tokens]), np.array([served.output_tokens])
        if usage := self.usage:
            outputs = usage.output_tokens * lengths.output_factor
            inputs = inputs if usage.input_tokens is None else usage.input_tokens * lengths.input_factor
        return inputs, outputs
