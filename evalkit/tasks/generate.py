"""Generated texts, against the set's references or else against the reference variant's own outputs."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf, nan
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from evalkit.core.errors import InputError, StageError
from evalkit.core.findings import quoted
from evalkit.core.messages import Message, plain_text
from evalkit.inputs import wording as say
from evalkit.inputs.columns import Columns, Layout, clean, decoded
from evalkit.inputs.sets import Item, ReferenceSet, read_table_set
from evalkit.models.kinds import GENERATOR, ModelKind
from evalkit.runtimes.protocols import Prompt
from evalkit.study import SetSpec
from evalkit.study.function_metric import FunctionMetric
from evalkit.study.sets import EVALUATE_PREFIX
from evalkit.tasks import functions, matching
from evalkit.tasks.methods import WriteAnswers
from evalkit.tasks.metric import (
    NEEDS_LABELS,
    NO_REFERENCE,
    Likeness,
    Mean,
    Measure,
    Metric,
    ReferenceRecords,
    Trivial,
    Unavailable,
    paired_means,
)
from evalkit.tasks.task import ModelInfo, Scored, SetPlan, Shown, Task, Work, is_stuck

if TYPE_CHECKING:
    from evalkit.tasks.evaluate_modules import TextModule

PASSAGE = "{context}\n\nAnswer with a few words from the passage.\nQuestion: {prompt}\nAnswer:"
LAYOUT = Layout(
    {
        "prompt": (
            "messages", "conversations", "instruction", "question", "input", "inputs", "query", "problem",
            "source", "article", "document", "dialogue", "text",
        ),
        "reference": (
            "references", "ideal", "answer", "answers", "target", "targets", "expected", "expected_output",
            "expected_answer", "reference_answer", "ground_truth", "gold", "output", "completion", "response",
            "summary", "highlights", "solution", "label",
        ),
        "context": ("passage", "input"),
    },
    label="reference",
)  # fmt: skip
_NEEDS_INSTRUCTION = ("source", "article", "document", "dialogue")
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_MOST_ITEMS = 500  # on which constant texts are tried


@dataclass(frozen=True)
class GenerateItem(Item):
    messages: tuple[Message, ...]  # system message, few-shot turns and template applied
    references: tuple[str, ...]  # empty in an unlabelled set

    @property
    def prompt(self) -> str:
        """The messages as plain text, for a model with no chat template."""
        return plain_text(self.messages)

    @property
    def labelled(self) -> bool:
        return bool(self.references)

    @property
    def texts(self) -> list[str]:
        return [self.prompt]


class Outputs(Scored):
    """A row is a runtime's `Completion`."""

    @cached_property
    def outputs(self) -> list[str]:
        return self.items["output"].tolist()

    def is_finite(self) -> bool:
        return True  # a count of tokens may be unknown

    def shown(self, reference: object) -> Shown:
        return {
            "prompt": [item.messages[-1]["content"] for item in self.data.items],
            "answer": self.outputs,
            "expected": [" | ".join(item.references) for item in self.data.items],
        }

    def result_notes(self, reference: object) -> list[str]:
        empty = sum(not output.strip() for output in self.outputs)
        return [f"{empty} of {len(self.outputs)} outputs are empty."] if empty else []

    def wanted(self, reference: "Outputs | None") -> list[list[str]]:
        """Raises StageError where there is nothing to match."""
        if self.data.labelled:
            wanted = [list(item.references) for item in self.data.items]
        elif reference and reference.model == self.model:
            wanted = [[output] for output in reference.outputs]
        else:
            raise StageError(NEEDS_LABELS if reference else NO_REFERENCE)
        if not any(text.strip() for texts in wanted for text in texts):
            raise StageError(
                "All of the texts to compare with are empty, so matching them would show nothing."
            )
        return wanted


def _modules() -> Any:
    """Importing `evaluate` takes seconds."""
    from evalkit.tasks import evaluate_modules

    return evaluate_modules


def _graded(module: "Callable[[], TextModule]", own: Outputs, reference: Outputs | None) -> Measure:
    try:
        wanted = own.wanted(reference)
    except StageError as error:
        return Unavailable(str(error))
    measure = module().measure(own.outputs, wanted, own.groups)
    return measure if own.data.labelled else Likeness(measure.value, 1, measure.unseen, measure.item_scores)


def _expected(reference: ReferenceRecords) -> list[tuple[str, ...]]:
    if reference.data:
        return [item.references for item in reference.data.items]
    labelled = reference.labelled
    return [tuple(text.split(" | ")) if labelled else () for text in reference.items["expected"]]


def _constants(expected: list[tuple[str, ...]]) -> list[str]:
    """The texts to try as the answer to every item: none, and those most often expected."""
    common = [text for text, _ in Counter(text for texts in expected for text in texts).most_common(3)]
    return [""] if len(set(expected)) == 1 else ["", *common]


def _best_constant(module: "Callable[[], TextModule]", reference: ReferenceRecords) -> float:
    """The best that one text scores if it is given every time."""
    expected, scorer = _expected(reference), module()
    constants = _constants(expected)
    tried = [list(texts) for texts in expected[:: -(-len(expected) // _MOST_ITEMS)]]
    scores = [scorer.compute(predictions=[text] * len(tried), references=tried) for text in constants]
    return float(np.nan_to_num([each["score"] for each in scores]).max())


def _text_metric(name: str, module: "Callable[[], TextModule]", label: str = "") -> Metric:
    trivial = Trivial("a constant answer", partial(_best_constant, module))
    return Metric(name, "higher", partial(_graded, module), label=label, trivial=trivial)


def _matched(name: str, match: Callable[[str, str], float], label: str = "") -> Metric:
    """The mean of `match`, each output against the expected text that suits it best."""
    return replace(_text_metric(name, lambda: _modules().BestMatch(match), label), paired=paired_means)


def _valid_json(own: Outputs, _: object) -> Measure:
    module = _modules().BestMatch(lambda output, _: float(matching.is_json(output)))
    return module.measure(own.outputs, [[""]] * len(own.outputs), own.groups)


def _outside(name: str, own: Outputs, reference: Outputs | None) -> Measure:
    try:
        wanted = own.wanted(reference)
        return _modules().outside_measure(name, own.outputs, wanted, own.groups)
    except StageError as error:
        return Unavailable(str(error))


def _case(item: GenerateItem, output: str, references: Sequence[str]) -> functions.Case:
    return functions.Case(item.id, item.messages[-1]["content"], output, references)


def _by_function(name: str, own: Outputs, reference: Outputs | None) -> Measure:
    try:
        wanted = own.wanted(reference)
    except StageError as error:
        return Unavailable(str(error))
    named = own.data.spec.functions[name]
    cases = list(map(_case, own.data.items, own.outputs, wanted))
    return Mean(functions.scores(named, cases), own.groups, *named.bounds)


def _best_constant_by_function(name: str, reference: ReferenceRecords) -> float:
    """Unknown once the set is not at hand: the run is then only being read, which runs none of its code."""
    if not (data := reference.data):
        return nan
    named, tried, means = data.spec.functions[name], data.items[:: -(-len(data.items) // _MOST_ITEMS)], []
    for text in _constants(_expected(reference)):
        with suppress(InputError):  # no variant gave this text
            means.append(
                functions.scores(named, [_case(item, text, item.references) for item in tried]).mean()
            )
    return float((min if named.better == "lower" else max)(means, default=nan))


def _function_metric(named: FunctionMetric) -> Metric:
    (low, high), lower = named.bounds, named.better == "lower"
    unit = f"{low:g} to {high:g}"
    return Metric(
        named.name,
        "lower" if lower else "higher",
        partial(_by_function, named.name),
        label=named.function.replace("_", " ").strip(),
        meaning=f"The study's own function {named.function} scores each answer from {unit}, and "
        f"{named.better or 'higher'} is better.",
        unit=unit,
        bounds=named.bounds,
        relative=named.bounds != (0, 1),
        swing=high - low,
        trivial=Trivial("a constant answer", partial(_best_constant_by_function, named.name)),
        paired=partial(paired_means, bounds=named.bounds),
    )


class GenerateTask(Task):
    needs = (GENERATOR,)
    metrics = (
        _matched("exact_match", matching.exact_match),
        _matched("f1", matching.token_f1, "F1"),
        _matched("final_number", matching.same_final_number),
        _matched("rouge_l", matching.rouge_l, "ROUGE-L"),
        _text_metric("chrf", lambda: _modules().chrf(), "chrF"),
        _text_metric("bleu", lambda: _modules().bleu(), "BLEU"),
        Metric("valid_json", "higher", _valid_json, label="valid JSON", form_only=True, paired=paired_means),
    )
    keys = ("metrics", "max_tokens", "stop", "template", "few_shot", "chat", "system")
    writes = True

    def read(self, spec: SetSpec) -> ReferenceSet:
        return read_table_set(spec, LAYOUT, _items)

    def with_examples(
        self, item: GenerateItem, examples: list[GenerateItem], data: ReferenceSet
    ) -> GenerateItem:
        turns: list[Message] = []
        for example in examples:
            answer = {"role": "assistant", "content": example.references[0]}
            turns += [*example.messages[_after_system(example.messages) :], answer]
        at = _after_system(item.messages)
        return replace(item, messages=(*item.messages[:at], *turns, *item.messages[at:]))

    def plan(self, data: ReferenceSet, model: ModelInfo) -> SetPlan:
        prompts = [self.request(item, data, model.kind) for item in data.items]
        return SetPlan(
            [Work(WriteAnswers(data.spec.max_tokens, data.spec.stop), prompts, 16)], partial(Outputs.of, data)
        )

    def check_functions(self, data: ReferenceSet) -> None:
        tried = data.items[: functions.PROBED_ITEMS]
        answers = [item.references or (item.messages[-1]["content"],) for item in tried]
        for named in data.spec.functions.values():
            right = [_case(item, texts[0], texts[:1]) for item, texts in zip(tried, answers, strict=True)]
            functions.check(named, right)

    def check_metrics(self, names: Sequence[str], trust_remote_code: bool) -> None:
        outside = [name for name in names if name.startswith(EVALUATE_PREFIX)]
        for module in (name.removeprefix(EVALUATE_PREFIX).partition(":")[0] for name in outside):
            if "/" in module and not Path(module).exists() and not trust_remote_code:
                raise InputError(
                    f"metrics: {module} runs its owner's code. Read it, then set trust_remote_code: true."
                )
        for name in outside:
            _modules().check_outside(name)

    def main_metric(self, data: ReferenceSet, model: ModelKind) -> Metric:
        return self.measured(None, data.spec.metrics)[0]

    def metric(self, name: str) -> Metric | None:
        if named := FunctionMetric.parse(name):
            return _function_metric(named)
        if not name.startswith(EVALUATE_PREFIX):
            return super().metric(name)
        return Metric(
            name,
            "higher",
            partial(_outside, name),
            label=name,
            unit="its own scale",
            bounds=(-inf, inf),
            outside=True,
        )

    def measured(self, own: Scored | None, asked: Sequence[str]) -> Sequence[Metric]:
        return [metric for name in asked if (metric := self.metric(name))]

    def flaw(self, reference: ReferenceRecords) -> str:
        """An output that is just the expected text lacks nothing, though it be empty or end at the limit."""
        items, expected = reference.items, _expected(reference)
        faults = {
            "cut_off": items["cut_off"].isin([True]) if "cut_off" in items else pd.Series(False, items.index),
            "empty": items["answer"].str.strip() == "",
        }
        outputs = items["answer"].tolist()
        for flaw, found in faults.items():
            rows = np.flatnonzero(found).tolist()
            right = sum(
                any(matching.exact_match(outputs[row], text) for text in expected[row]) for row in rows
            )
            if len(rows) - right > len(items) / 2:
                return flaw
        return "constant" if is_stuck(items) else ""

    def request(self, item: GenerateItem, data: ReferenceSet, model: ModelKind) -> Prompt:
        return item.prompt if data.spec.chat is False else list(item.messages)


TASK = GenerateTask()


def _items(columns: Columns) -> list[GenerateItem]:
    spec, several = columns.spec, columns.found.get("reference", "").endswith("s")
    references = [_references(cell, several) for cell in columns.cells("reference")]
    if all(len(texts) == 1 and re.fullmatch(r"(?s)\[['\"].*\]", texts[0]) for texts in references):
        columns.table.notes.append(
            "Each reference looks like a list, and was taken as one text. "
            "If it is several references, name the column 'references'."
        )
    chats: list[list[Message] | None] = []
    asked = columns.texts("prompt")
    for row, cell in enumerate(columns.cells("prompt")):
        chats.append(chat := _conversation(cell, columns.where(row, "prompt")))
        if chat is None:
            continue
        if chat[-1]["role"] == "assistant":
            references[row] = references[row] or _references(chat[-1]["content"], several=False)
            chat.pop()
        asked[row] = chat[-1]["content"] if chat else ""
    extra = {"prompt": asked, columns.found["prompt"]: asked} if "prompt" in columns.found else {}
    rendered = columns.render(_template(columns, spec), extra)
    if not spec.template:
        contexts = columns.texts("context")
        rendered = [
            full if context else bare for full, bare, context in zip(rendered, asked, contexts, strict=True)
        ]
    complete = [bool(text and (bare or not extra)) for text, bare in zip(rendered, asked, strict=True)]
    ids, groups = columns.identities()
    items = []
    for row in columns.kept(complete, list(map(bool, references))):
        *earlier, last = chats[row] or [{"role": "user"}]
        messages = [*earlier, {**last, "content": rendered[row]}]
        if spec.system:
            others = earlier[1:] if earlier and earlier[0]["role"] == "system" else earlier
            messages = [{"role": "system", "content": spec.system}, *others, messages[-1]]
        items.append(GenerateItem(ids[row], groups[row], tuple(messages), references[row]))
    return items


def _references(cell: Any, several: bool) -> tuple[str, ...]:
    """A list is several references. Any other JSON value is one, as a model should write it."""
    listed = decoded(cell) if several else cell
    if isinstance(listed, dict) and isinstance(listed.get("text"), list):  # the Hub's layout of SQuAD
        listed = listed["text"]
    values = listed if isinstance(listed, list) else [cell]
    texts = (
        clean(value.get("text", value) if several and isinstance(value, dict) else value) for value in values
    )
    return tuple(dict.fromkeys(text.strip() for text in texts if text))


def _template(columns: Columns, spec: SetSpec) -> str:
    column = columns.found.get("prompt")
    if spec.template:
        return spec.template
    if "context" in columns.found:
        return PASSAGE if column == "question" else "{prompt}\n\n{context}"
    if column in _NEEDS_INSTRUCTION and not spec.system:
        columns.table.notes.append(say.no_instruction(quoted(column)))
    return "{prompt}"


def _conversation(cell: Any, where: str) -> list[Message] | None:
    """The messages in a cell, or None if it holds anything else."""
    turns = decoded(cell)
    if not (
        isinstance(turns, list)
        and turns
        and isinstance(turns[0], dict)
        and {"role", "from"} & turns[0].keys()
    ):
        return None
    messages = []
    for turn in turns:
        turn = turn if isinstance(turn, dict) else {}
        role, content = (
            str(turn.get("role", turn.get("from"))).lower(),
            turn.get("content", turn.get("value")),
        )
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "\n".join(str(part["text"]) for part in content)
        role = _ROLES.get(role, role)
        if role not in ("system", "user", "assistant") or not isinstance(content, str):
            raise InputError(
                f"{where}: each message needs a 'role' (system, user or assistant) and text as its 'content'."
            )
        messages.append({"role": role, "content": content})
    return messages


def _after_system(messages: tuple[Message, ...]) -> int:
    return int(len(messages) > 1 and messages[0]["role"] == "system")
