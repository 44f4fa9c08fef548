"""A tokenizer's chat template, made to give the same text on every day."""

import dataclasses
import datetime
import functools
import json
import re
from typing import Any

import jinja2

from interventions import InputError

# The day that Llama 3's templates name when they have no clock.
DATE = datetime.datetime(2024, 7, 26)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# These stand for the turns' own words, to find what the template puts around them.
_ASKED, _REPLIED = "Xquestion", "Xreply"


@dataclasses.dataclass(frozen=True)
class Chat:
    """Makes prompts into a user's turn, and knows how a reply to one starts."""

    tokenizer: Any

    def turn(self, prompt: str) -> str:
        """Returns a prompt as a user's turn, with the assistant's opened."""
        if not self.tokenizer.chat_template:
            raise InputError("this model has no chat template. Leave chat off.")
        if marker := self._marker_in(prompt):
            raise InputError(
                f"the prompt holds {marker!r}, so it is in the chat template already. "
                "Leave chat (--chat) off, or give the user's words alone."
            )
        return self._rendered(prompt)

    def words_in(self, turn: str) -> tuple[int, int]:
        """Returns where the user's own words start and end in what `turn` returned."""
        before, after = self._frame
        if turn.startswith(before) and turn.endswith(after):
            return len(before), len(turn) - len(after)
        return 0, len(turn)

    @property
    def ending(self) -> str:
        """What follows the user's words, up to the reply. Empty without a template that works."""
        return self._frame[1]

    @functools.cached_property
    def space_before_reply(self) -> bool | None:
        """Whether a reply's first word has a leading space. None if the template does not show."""
        opened = self._rendered(_ASKED)
        try:
            whole = self._rendered(_ASKED, _REPLIED)
        except InputError:
            whole = ""
        if whole.startswith((opened + _REPLIED, f"{opened} {_REPLIED}")):
            return whole[len(opened)] == " "
        return False if opened[-1:].isspace() else None

    @functools.cached_property
    def _frame(self) -> tuple[str, str]:
        """The text before and after the user's words; empty without a template that works."""
        try:
            text = self._rendered(_ASKED) if self.tokenizer.chat_template else ""
        except InputError:
            text = ""
        before, _, after = text.rpartition(_ASKED)
        return before, after

    @functools.cached_property
    def _special(self) -> list[str]:
        """The special tokens that the template writes."""
        added = self.tokenizer.get_added_vocab()
        return [token for token in added if token.strip() and token in "".join(self._frame)]

    def _marker_in(self, prompt: str) -> str | None:
        if found := [token for token in self._special if token in prompt]:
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

    def _rendered(self, *contents: str) -> str:
        roles = zip(("user", "assistant"), contents, strict=False)
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in roles],
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=len(contents) == 1,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template cannot be used: {error}") from None
