"""Text from users and caches, kept inert in one line or in Markdown."""

import re
from collections.abc import Collection, Iterable, Sequence

# An underscore inside a word starts no emphasis, so names such as fp8_e4m3 stay readable.
# GitHub makes links of bare addresses, which the last three break.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@", re.IGNORECASE)


def one_line(text: str) -> str:
    """The text with spaces in place of line breaks and of characters that a terminal would act on."""
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def markdown_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, figures: Collection[str] = ()
) -> str:
    """A table whose cells stay plain text, with the columns named in `figures` set to the right."""
    head, *body = ([markdown_text(str(cell)) for cell in row] for row in (headings, *rows))
    rule = ["---:" if heading in figures else "---" for heading in headings]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, rule, *body))
