"""A chat as users give it: a list of messages, each with a role and its text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from interventions import InputError, suggest

Messages = Sequence[Mapping[str, str]]
ROLES = ("system", "user", "assistant", "tool")
_AS_IN = 'as in {"role": "user", "content": "Hello"}'


class Message(NamedTuple):
    """One turn of a chat."""

    role: str
    content: str


def is_chat(prompt: Any) -> bool:
    """Says whether a prompt is meant as a list of messages, whether or not they are sound."""
    # pandas reads a chat from Parquet as an array of objects.
    is_listed = isinstance(prompt, list | tuple) or (isinstance(prompt, np.ndarray) and prompt.ndim)
    return bool(is_listed) and any(isinstance(x, Mapping) for x in prompt)


def checked(chat: Sequence[Any]) -> list[Message]:
    """Returns a chat's messages, or names the first that is not sound."""
    return [_message(given, f"message {number}") for number, given in enumerate(chat)]


def _message(given: Any, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(
            f"{name} is {given!r:.60}. A list that holds a message is one chat, so each member "
            f"needs a role and content, {_AS_IN}. For several prompts, give each chat its own list."
        )
    # A table of chats gives every message all the keys, with nulls for those that it lacks.
    keys = [key for key, value in given.items() if value is not None]
    if lacking := [key for key in Message._fields if key not in keys]:
        has = ", ".join(map(str, keys)) or "nothing"
        raise InputError(f"{name} has no {lacking[0]!r}. It has: {has}. Write it {_AS_IN}.")
    if stray := [key for key in keys if key not in Message._fields]:
        raise InputError(
            f"{name} has the key {stray[0]!r}, which would not reach the model. Remove it, or "
            "put its text in the content."
        )
    role, content = given["role"], given["content"]
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"{name} has the unknown role {role!r:.60}. {suggest(str(role), ROLES)}")
    if not isinstance(content, str):
        raise InputError(f"{name} has {content!r:.60} as its content. Write it as one text.")
    # An empty system prompt replaces a template's own, and an empty reply has only just begun.
    if role == "user" and not content:
        raise InputError(f"{name}, the user's, is empty.")
    return Message(role, content)
