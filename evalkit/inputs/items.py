"""The typed rows of a reference set.

An item's `id` is unique in its set and does not change with `limit`. Items that are not independent,
such as questions on one passage, share a `group`; otherwise `group` equals `id`.
"""

from dataclasses import dataclass, field
from typing import Any

from evalkit.core.messages import Message, plain_text
from evalkit.study import SetSpec


@dataclass(frozen=True)
class TextItem:
    """A paragraph of a text, for models that encode rather than continue it."""

    id: str
    group: str
    text: str


@dataclass(frozen=True)
class ChoiceItem:
    id: str
    group: str
    question: str
    prompt: str  # few-shot examples and template, fully rendered; each choice follows after one space
    choices: tuple[str, ...]
    answer: int | None  # counted from 0


@dataclass(frozen=True)
class GenerateItem:
    id: str
    group: str
    messages: tuple[Message, ...]  # system message, few-shot turns and template applied
    references: tuple[str, ...]  # empty in an unlabelled set

    @property
    def prompt(self) -> str:
        """The messages as plain text, for a model with no chat template."""
        return plain_text(self.messages)


@dataclass(frozen=True)
class ClassifyItem:
    id: str
    group: str
    text: str
    prompt: str  # for a language model that scores the labels; each follows after one space
    label: str | None  # as in the file


@dataclass(frozen=True)
class PairItem:
    id: str
    group: str
    text1: str
    text2: str
    score: float | None


@dataclass(frozen=True)
class QueryItem:
    id: str
    group: str
    text: str
    relevant: dict[str, int]  # document id -> grade, above 0


Item = TextItem | ChoiceItem | GenerateItem | ClassifyItem | PairItem | QueryItem


@dataclass
class ReferenceSet:
    spec: SetSpec
    sha256: str
    total: int  # items that could be scored, before `limit`
    items: list[Any]  # of the kind's own item type, in scoring order, after `limit`
    text: str = ""  # text: all of it, as llama-perplexity would read it
    labels: dict[str, str] = field(default_factory=dict)  # classify: label in the file -> the words for it
    corpus: dict[str, str] = field(
        default_factory=dict
    )  # retrieval: id -> title and text, whatever the limit
    notes: list[str] = field(default_factory=list)  # what the report must say, such as dropped rows

    @property
    def labelled(self) -> bool:
        """A set has labels for all of its items or for none."""
        return bool(self.items) and has_label(self.items[0])


def has_label(item: Item) -> bool:
    match item:
        case ChoiceItem(answer=label) | ClassifyItem(label=label) | PairItem(score=label):
            return label is not None
        case GenerateItem():
            return bool(item.references)
        case QueryItem():
            return bool(item.relevant)
    return False
