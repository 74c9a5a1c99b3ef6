"""Conversations and answers as text, the same for sets and for every runtime."""

from collections.abc import Iterable

Message = dict[str, str]  # role, content


def plain_text(messages: str | Iterable[Message]) -> str:
    """Turns are set apart by a blank line, and an answer follows its question after one space."""
    if isinstance(messages, str):
        return messages
    text = ""
    for message in messages:
        gap = " " if message["role"] == "assistant" else "\n\n"
        text += (gap if text else "") + message["content"]
    return text


def without_reasoning(text: str) -> str:
    """Some chat templates open the block themselves, so that only its end is in the answer."""
    if "</think>" in text:
        return text.partition("</think>")[2].lstrip()
    return "" if text.lstrip().startswith("<think>") else text
