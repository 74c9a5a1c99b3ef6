"""How a generated text is matched with an expected one, in any script."""

import json
import re
import string
import unicodedata
from collections import Counter
from decimal import Decimal
from types import SimpleNamespace

# Scripts that put no space between words, so that each character is a token: Thai, Lao, Burmese,
# Khmer, kana and Han.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af])"
)
_MINUS = r"(?<![\w)%])-"  # and not a hyphen or a subtraction
_LEADING_POINT = r"(?<![\w.])\."
_THOUSANDS = r",(?:\d\d,)*\d{3}(?!\d)"  # also as in India: 1,00,000
_PART_OF_NUMBER = re.compile(
    rf"((?<=\d)(?!{_THOUSANDS})[^\w\s](?=\d)|{_MINUS}(?=\$?\.?\d)|{_LEADING_POINT}(?=\d))"
)
_DIGITS = rf"(?:\d{{1,3}}(?:{_THOUSANDS})+|\d+)(?:\.\d+)?|{_LEADING_POINT}\d+"
_NUMBER = rf"(?:{_MINUS}\$?)?(?:{_DIGITS})(?:/[1-9]\d*(?![.,/]?\d))?"
_MARKED_NUMBER = re.compile(rf"####[ \t]*\$?({_NUMBER})(?![\d.,/]*[.)] +\S)")  # not a heading: #### 1. Step
_POWERS_AND_INDICES = re.compile("[\u00b2\u00b3\u00b9\u2070-\u208e]")
_PLAIN_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{FRACTION SLASH}", "--/")
_ARTICLES = {"a", "an", "the"}


def spaced(text: str) -> str:
    return _UNSPACED.sub(r" \1 ", text)


def words(text: str) -> list[str]:
    """Runs of letters, marks and digits: on ASCII, the tokens of rouge-score, which drops all else."""
    folded = spaced(_folded(text))
    kept = "".join(letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in folded)
    return kept.split() or folded.split() or [""]


def answer_words(text: str) -> list[str]:
    """As SQuAD, without case, punctuation or articles; but 3.5 is not 35, -5 is not 5, and A is not empty."""
    folded = spaced(_folded(text))
    parts = _PART_OF_NUMBER.split(folded)
    parts[::2] = ["".join(letter for letter in part if not _is_punctuation(letter)) for part in parts[::2]]
    plain = "".join(parts).split()
    return [word for word in plain if word not in _ARTICLES] or plain or folded.split() or [""]


def exact_match(output: str, expected: str) -> float:
    return float(answer_words(output) == answer_words(expected))


def token_f1(output: str, expected: str) -> float:
    given, wanted = Counter(answer_words(output)), Counter(answer_words(expected))
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def rouge_l(output: str, expected: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer  # brings nltk, which takes seconds

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words))
    return float(scorer.score(expected, output)["rougeL"].fmeasure)


def same_final_number(output: str, expected: str) -> float:
    """An expected text that holds no number has to be matched exactly."""
    wanted = final_number(expected)
    return exact_match(output, expected) if wanted is None else float(final_number(output) == wanted)


def final_number(text: str) -> Decimal | None:
    """The number after the first `####`, as in GSM8K, or else the last one. A comma marks thousands."""
    folded = spaced(_folded(_POWERS_AND_INDICES.sub(" ", text))).replace("{,}", ",")  # as LaTeX has it
    if not (numbers := _MARKED_NUMBER.findall(folded)[:1] or re.findall(_NUMBER, folded)):
        return None
    above, _, below = re.sub("[,$]", "", numbers[-1]).partition("/")
    return Decimal(above) / Decimal(below) if below else Decimal(above)


def is_json(text: str) -> bool:
    """The whole text is JSON by the standard: no code fence around it, and no NaN."""
    constants: list[str] = []
    try:
        json.loads(text, parse_constant=constants.append, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return not constants


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN_SIGNS)


def _is_punctuation(letter: str) -> bool:
    return letter in string.punctuation or unicodedata.category(letter).startswith("P")
