"""Plain building blocks for terminal output. Names from a run are printed as text, whatever they hold."""

import os
import re

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
PIPED_WIDTH = 120


class Screen:
    """Standard output."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        if not self._console.is_terminal and "COLUMNS" not in os.environ:
            self._console.width = PIPED_WIDTH
        self.width = self._console.width

    def show(self, content: RenderableType = "", wrap: bool = True) -> None:
        """A command must not be wrapped, or it could not be pasted."""
        with self._console.capture() as captured:
            self._console.print(content, soft_wrap=not wrap)
        lines = "\n".join(line.rstrip() for line in captured.get().splitlines())
        encoding = self._console.encoding
        print(lines.encode(encoding, errors="replace").decode(encoding), file=self._console.file)


def plain(content: str, style: str = "") -> Text:
    return Text(CONTROL.sub(" ", content), style=style)


def table(*headers: str) -> Table:
    """A header that starts with `>` is aligned right, and one with `~` gives way on a narrow screen."""
    columns = [
        Column(
            plain(header.lstrip(">~")),
            justify="right" if header.startswith(">") else "left",
            no_wrap=not header.startswith("~"),
            overflow="fold",
        )
        for header in headers
    ]
    titled = any(header.strip(">~") for header in headers)
    return Table(*columns, box=None, pad_edge=False, header_style="bold", show_header=titled)


def add_row(target: Table, *cells: str, style: str = "") -> None:
    target.add_row(*(plain(cell) for cell in cells), style=style)


def tail(content: str, width: int) -> str:
    """The end of a dotted name says most."""
    return content if len(content) <= width else "..." + content[3 - width :]
