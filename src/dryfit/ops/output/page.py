"""A page of headings, lines and tables that can be shown in a terminal or as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_WIDTH_WHEN_PIPED = 140


@dataclass(frozen=True)
class _Block:
    kind: str
    text: str = ""
    rows: Sequence[Sequence[str]] = ()


@dataclass
class Page:
    blocks: list[_Block] = field(default_factory=list)

    def title(self, text: str) -> None:
        self.blocks.append(_Block("title", text))

    def heading(self, text: str) -> None:
        self.blocks.append(_Block("heading", text))

    def line(self, text: str) -> None:
        self.blocks.append(_Block("line", text))

    def items(self, texts: Iterable[str]) -> None:
        self.blocks += [_Block("item", text) for text in texts]

    def notes(self, texts: Iterable[str]) -> None:
        self.blocks += [_Block("note", text) for text in texts]

    def code(self, text: str) -> None:
        self.blocks.append(_Block("code", text.rstrip()))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Columns that are empty throughout are left out."""
        cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
        used = [column for column in range(len(header)) if any(row[column] for row in cells)]
        if cells:
            self.blocks.append(_Block("table", rows=[[row[column] for column in used] for row in (header, *cells)]))

    def print(self) -> None:
        console = Console(highlight=False)
        if not console.is_terminal:
            console.width = max(console.width, _WIDTH_WHEN_PIPED)
        styles = {"title": "bold", "heading": "bold cyan", "note": "dim"}
        for block in self.blocks:
            if block.kind == "table":
                table = Table(box=None, pad_edge=False, header_style="underline")
                for name in block.rows[0]:
                    table.add_column(Text(name), overflow="fold")
                for row in block.rows[1:]:
                    table.add_row(*map(Text, row))
                console.print(Padding(table, (0, 0, 0, 2), expand=False))
                continue
            prefix = {"title": "", "heading": "\n", "item": "  - ", "code": "    "}.get(block.kind, "  ")
            text = prefix + (block.text.replace("\n", "\n    ") if block.kind == "code" else block.text)
            # Unwrapped, so that paths and commands can be copied.
            console.print(Text(text, styles.get(block.kind, "")), soft_wrap=True)

    def markdown(self) -> str:
        parts = []
        for block, following in zip(self.blocks, [*self.blocks[1:], None], strict=True):
            if block.kind == "table":
                rows = [" | ".join(_escaped(cell).replace("\n", "<br>") for cell in row) for row in block.rows]
                rows.insert(1, " | ".join("---" for _ in block.rows[0]))
                text = "\n".join(f"| {row} |" for row in rows)
            elif block.kind == "code":
                text = f"```\n{block.text}\n```"
            else:
                text = {"title": "# ", "heading": "## ", "item": "- ", "note": "> "}.get(block.kind, "") + _escaped(
                    block.text
                )
            in_list = block.kind == "item" and following is not None and following.kind == "item"
            parts.append(text + ("\n" if in_list else "\n\n"))
        return "".join(parts).rstrip() + "\n"


def _escaped(text: str) -> str:
    for mark in ("\\", "|", "*", "<", "__", "]("):
        text = text.replace(mark, "".join(f"\\{character}" for character in mark))
    return text
