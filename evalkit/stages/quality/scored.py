"""What scoring one set with one variant yields, before any metric is taken from it."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd


@dataclass
class Scored:
    """A variant's raw results, in the set's order. The first column of `items` is `item`, the id.

    | Set | Columns of `items` | Keys of `vectors` |
    |---|---|---|
    | text, language model | tokens, bytes, nll; beside a reference also kl (per token), same_top | |
    | text, embedding model | | texts |
    | text or classify, classifier | prediction | |
    | choice | logprobs (per choice) | |
    | generate | output; optionally input_tokens, output_tokens, cut_off | |
    | similarity | | text1, text2 |
    | retrieval | | queries, corpus |

    Any of them may have a `truncated` column.
    """

    items: pd.DataFrame
    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    tokenizer: str = ""  # a hash of a text set's token ids: windows pair up only where it is equal
    model: str = ""  # the original model: vectors are comparable only where it is equal
    notes: list[str] = field(default_factory=list)
    windows: int = 0  # of the whole text, before `limit`, where the items are windows
