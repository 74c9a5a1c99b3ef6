"""Notes on the user's files that name something in them. A report without texts leaves those names out."""

from collections.abc import Sequence

from evalkit.core.findings import NOTHING, Finding, private, wording


def listed(names: Sequence[str]) -> Finding:
    """The first of a file's own names, such as those of its columns."""
    return private(", ".join(names[:20])) if names else NOTHING


@wording
def no_labels(label: str, unused: str) -> str:
    hint = (
        f" If one of the unused columns ({unused}) is the {label}, map it with 'columns'." if unused else ""
    )
    return f"The set has no labels, so variants are only compared with the reference.{hint}"


@wording
def by_row_number(repeated: str) -> str:
    problem = f"repeated ({repeated})" if repeated else "empty"
    return f"Items go by row number, since some of their ids are {problem}."


@wording
def grouped(count: int, column: str) -> str:
    return f"Items form {count:,} groups, by the column {column}."


@wording
def no_token_counts(side: str, unused: str) -> str:
    hint = f" If one of {unused} holds them, map it with 'columns'." if unused else ""
    return f"The log has no {side}.{hint}"


@wording
def unordered_times(column: str) -> str:
    return f"The times in {column} are in no order. Check that they are not latencies."


@wording
def one_sheet(read: str, others: Sequence[str]) -> str:
    return f"Only the sheet {read} was read, not {', '.join(others)}."


@wording
def no_instruction(column: str) -> str:
    return (
        f"The prompts are the column {column} with no instruction. "
        "Add one with a 'template', such as \"Summarize in one sentence:\\n{prompt}\"."
    )


@wording
def rounded_times(unit: str) -> str:
    return (
        f"Times are whole {unit}s, so each {unit}'s requests seem to come at once, and may be given far too many "
        "machines. Give the exact times, or a rate and a peak."
    )
