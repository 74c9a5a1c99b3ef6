"""Raw results that a test makes up before it knows their set, and the quality stage's summary of them."""

from dataclasses import dataclass, field

import pandas as pd

from evalkit.inputs.sets import ReferenceSet
from evalkit.stages.quality import summary
from evalkit.study import SetSpec
from evalkit.tasks.choice import ChoiceScores
from evalkit.tasks.classify import Predictions
from evalkit.tasks.embeddings import TextVectors
from evalkit.tasks.generate import GenerateItem, Outputs
from evalkit.tasks.retrieval import SearchVectors
from evalkit.tasks.similarity import PairVectors
from evalkit.tasks.text import ScoredWindows

_BY_COLUMN = {"logprobs": ChoiceScores, "prediction": Predictions, "output": Outputs}
_BY_PART = {"texts": TextVectors, "text1": PairVectors, "queries": SearchVectors}


@dataclass
class Raw:
    items: pd.DataFrame
    vectors: dict = field(default_factory=dict)
    tokenizer: str = ""
    model: str = ""
    windows: int = 0

    def on(self, data):
        if "nll" in self.items:
            return ScoredWindows(data, self.items, self.tokenizer, self.windows, model=self.model)
        if self.vectors:
            return _BY_PART[next(iter(self.vectors))](data, self.items, self.vectors, model=self.model)
        (column,) = _BY_COLUMN.keys() & set(self.items)
        return _BY_COLUMN[column](data, self.items, model=self.model)


def summarize(data, metrics, results, reference):
    return summary.summarize(data, metrics, {name: raw.on(data) for name, raw in results.items()}, reference)


def grade(metric, outputs, references):
    """A generate set's measure of these outputs."""
    items = [GenerateItem(str(n), str(n), (), tuple(texts)) for n, texts in enumerate(references)]
    data = ReferenceSet(SetSpec(name="s", kind="generate", path="/set.csv"), "", len(items), items)
    return data.spec.task.metric(metric).measure(
        Outputs.of(data, ({"output": text} for text in outputs)), None
    )
