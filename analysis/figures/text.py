"""Makes users' text safe and legible in a figure. Draw it with `parse_math=False`."""


def printable(text: str) -> str:
    r"""Writes newlines and other characters that have no glyph as escapes, such as \n and \x00.

    An SVG that held some of them raw would not open.
    """
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def token_label(token: str, longest: int) -> str:
    """Returns a token with its spaces as dots. One that is cut short ends in "…"."""
    token = token if len(token) <= longest else token[: longest - 1] + "…"
    return printable(token.replace("\\", "\\\\")).replace(" ", "·")


def ending(text: str, longest: int) -> str:
    """Returns the end of a text, which is what a prediction follows."""
    text = printable(text)
    return text if len(text) <= longest else "…" + text[1 - longest :]
