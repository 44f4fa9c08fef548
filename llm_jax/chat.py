"""A tokenizer's chat template, made to give the same text on every day."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from interventions import InputError
from llm_jax.messages import Message

# The day that Llama 3's templates name when they have no clock.
DATE = datetime.datetime(2024, 7, 26)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# These stand for the turns' own words, to find what the template puts around them.
_ASKED, _REPLIED = "Xquestion", "Xreply"
_EXCHANGE = (Message("user", _ASKED), Message("assistant", _REPLIED))


class Rendered(NamedTuple):
    """A chat in its template.

    Attributes:
        string: The text to tokenise.
        words: Where each message's own text starts and ends in it, in the string's order.
        space_before_reply: Whether what follows should start with a space. None if the reply has
            begun, or if the template does not show.
    """

    string: str
    words: tuple[tuple[int, int], ...]
    space_before_reply: bool | None


@dataclasses.dataclass(frozen=True)
class Chat:
    """Puts messages in the template, and knows how a reply to them starts."""

    tokenizer: Any
    _outlines: dict[tuple[Message, ...], list[str]] = dataclasses.field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def turn(self, prompt: str) -> Rendered:
        """Returns a prompt as a user's turn, with the assistant's opened."""
        if not self.tokenizer.chat_template:
            raise InputError("this model has no chat template. Leave chat off.")
        if marker := self._marker_in(prompt):
            raise InputError(
                f"the prompt holds {marker!r}, so it is in the chat template already. "
                "Leave chat (--chat) off, or give the user's words alone."
            )
        return self.render([Message("user", prompt)])

    def render(self, messages: Sequence[Message]) -> Rendered:
        """Returns a chat that ends where the assistant writes next.

        A last message of the assistant's is left open, to go on with. After any other, the
        assistant's turn is opened.
        """
        if not self.tokenizer.chat_template:
            raise InputError("this model has no chat template. Write the prompt as plain text.")
        outline = self._outline(messages)
        for number, message in enumerate(messages):
            if marker := self._marker_in(message.content, "".join(outline[::2])):
                raise InputError(
                    f"message {number} holds {marker!r}, with which the chat template marks its "
                    "turns. Remove it; or, if it is meant, write the whole prompt as plain text."
                )
        string, last = self._rendered(messages), messages[-1]
        space = self.space_before_reply
        if last.role == "assistant" and last.content.strip():
            space = None
        elif last.role == "assistant" and string[-1:].isspace():
            space = False
        return Rendered(string, _words_in(string, messages, outline), space)

    @property
    def ending(self) -> str:
        """What follows the user's words, up to the reply. Empty without a template that works."""
        return self._frame[1]

    @functools.cached_property
    def space_before_reply(self) -> bool | None:
        """Whether a reply's first word has a leading space. None if the template does not show."""
        opened = _ASKED.join(self._frame)
        try:
            whole = self._rendered(_EXCHANGE, closed=True)
        except InputError:
            whole = ""
        if whole.startswith((opened + _REPLIED, f"{opened} {_REPLIED}")):
            return whole[len(opened)] == " "
        return False if opened[-1:].isspace() else None

    @functools.cached_property
    def _frame(self) -> tuple[str, str]:
        """The text before and after the user's words; empty without a template that works."""
        try:
            text = self._rendered(_EXCHANGE[:1]) if self.tokenizer.chat_template else ""
        except InputError:
            text = ""
        before, _, after = text.rpartition(_ASKED)
        return before, after

    @functools.cached_property
    def _special(self) -> list[str]:
        """The special tokens that the template writes."""
        added = self.tokenizer.get_added_vocab()
        return [token for token in added if token.strip() and token in "".join(self._frame)]

    @functools.cached_property
    def _control(self) -> list[str]:
        """The tokens that the tokenizer flags as special. Qwen3's <think> is not among them."""
        return [x.content for x in self.tokenizer.added_tokens_decoder.values() if x.special]

    def _marker_in(self, prompt: str, frames: str = "") -> str | None:
        """Returns a mark of a turn in a user's text. `frames` is more of the template's own."""
        if found := [token for token in self._special if token in prompt]:
            return found[0]
        if found := [token for token in self._control if token in frames and token in prompt]:
            return found[0]
        # Some templates mark their turns with plain text, such as [INST] and [/INST].
        before, closing = self._frame[0], self._frame[1].strip()
        for token in self._special:
            before = before.replace(token, "\n")
        opening = before.strip().rpartition("\n")[2]
        return opening if opening and closing and opening in prompt and closing in prompt else None

    @functools.cached_property
    def _template(self) -> str:
        """The template, with each reading of the clock replaced by its text on `DATE`."""
        template = self.tokenizer.get_chat_template()
        template = _CLOCK.sub(lambda call: json.dumps(DATE.strftime(call[2])), template)
        if re.search(r"strftime_now\s*\(", template):
            raise InputError(
                "this chat template reads the clock, so its prompts would change from day to day. "
                "Write them out in the template, and leave chat off."
            )
        return template

    def _outline(self, messages: Sequence[Message]) -> list[str]:
        """Returns the template's own pieces of text, and between them the messages' numbers.

        It refuses roles, or an order of them, that the template rejects or would leave out.
        """
        stand_ins = tuple(
            Message(role, content and f"Xmessage{number}X")
            for number, (role, content) in enumerate(messages)
        )
        if stand_ins in self._outlines:
            return self._outlines[stand_ins]
        roles = [message.role for message in messages]
        # Many templates write any role that they are given, although the model never saw it.
        if "tool" in roles and not re.search("""["']tool["']""", self._template):
            raise InputError(
                f"message {roles.index('tool')} has the role 'tool', which this chat template "
                "does not know. Give its text as the user's."
            )
        outline = re.split(r"Xmessage(\d+)X", self._rendered(stand_ins))
        for number, (role, content) in enumerate(messages):
            if content and str(number) not in outline[1::2]:
                raise InputError(
                    f"the chat template would leave out message {number}, the {role}'s, from the "
                    f"order {', '.join(roles)}. Move it, or put its text in another message."
                )
        self._outlines[stand_ins] = outline
        return outline

    def _rendered(self, messages: Sequence[Message], *, closed: bool = False) -> str:
        """Runs the template in transformers' sandbox. `closed` ends a last reply as finished."""
        is_reply = messages[-1].role == "assistant"
        template = self._template
        try:
            return self.tokenizer.apply_chat_template(
                [message._asdict() for message in messages],
                chat_template=template,
                tokenize=False,
                add_generation_prompt=not is_reply,
                continue_final_message=is_reply and not closed,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            # A template's own raise_exception gives this very class, and its faults a subclass.
            if type(error) is jinja2.TemplateError:
                order = ", ".join(message.role for message in messages)
                raise InputError(
                    f"the chat template rejects these messages ({order}). It says: {error}"
                ) from None
            if isinstance(error, ValueError) and "continue_final_message" in str(error):
                raise InputError(_changed(len(messages) - 1, messages[-1])) from None
            raise InputError(f"the chat template cannot be used: {error}") from None


def _words_in(
    string: str, messages: Sequence[Message], outline: Sequence[str]
) -> tuple[tuple[int, int], ...]:
    """Finds each message in the rendered text, and refuses one that is not there whole.

    Only spaces may differ. Qwen3's template, for one, drops the reasoning of earlier replies.
    """
    spans, at = [], 0
    for frame, number in zip(outline[::2], map(int, outline[1::2]), strict=False):
        # The template's own text may hold the same words, so the search starts after it.
        if framed := re.compile(rf"\s*{re.escape(frame.strip())}").match(string, at):
            at = framed.end()
        words = r"\s*".join(map(re.escape, messages[number].content.split()))
        if not (found := re.compile(words).search(string, at)):
            raise InputError(_changed(number, messages[number]))
        spans.append(_with_own_spaces(found, messages[number].content))
        at = found.end()
    return tuple(spans)


def _with_own_spaces(found: re.Match[str], content: str) -> tuple[int, int]:
    """Widens a match by the spaces and newlines around the message, if the template kept them."""
    start = found.start() - (len(content) - len(content.lstrip()))
    is_kept = start >= 0 and found.string.startswith(content, start)
    return (start, start + len(content)) if is_kept else found.span()


def _changed(number: int, message: Message) -> str:
    return (
        f"the chat template would drop or change a part of message {number}, the {message.role}'s: "
        f"{message.content!r:.60}. Give it as the template keeps it; or write the whole prompt as "
        "plain text."
    )
