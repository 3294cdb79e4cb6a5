"""A run's notes, tables and figures, on the terminal and as one self-contained page."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table

from tracetune import ranks
from tracetune.stored import read_stored, write_stored

if TYPE_CHECKING:
    import pandas as pd

type Section = dict[str, Any]
"""A `text`, a plotly `figure`, a `trace`, or a table's `title`, `columns` and `rows`."""


def table_section(title: str, table: "pd.DataFrame") -> Section:
    def cell(value: Any) -> str:
        return "" if value != value else f"{value:.3g}" if isinstance(value, float) else str(value)

    rows = [list(map(cell, row)) for row in table.itertuples(index=False)]
    return {"title": title, "columns": list(table.columns), "rows": rows}


def stacked(tables: Sequence["pd.DataFrame"]) -> "pd.DataFrame":
    """One table of several tasks or runs. The commands use this, and never import pandas."""
    import pandas as pd

    return pd.concat(tables, ignore_index=True)


def save_sections(folder: Path, sections: list[Section]) -> None:
    write_stored(folder / "report.json", {"sections": sections})


def load_sections(folder: Path) -> list[Section]:
    with read_stored(folder / "report.json", "run") as saved:
        return saved["sections"]


def show(sections: Sequence[Section]) -> None:
    """Print the tables."""
    console = Console(markup=False, highlight=False, emoji=False, quiet=not ranks.is_main())
    if not console.is_terminal:
        console.width = 200
    for section in sections:
        if "rows" in section:
            table = Table(box=box.SIMPLE_HEAD)
            for index, name in enumerate(section["columns"]):
                table.add_column(name, justify="right" if index else "left", overflow="fold")
            for row in section["rows"]:
                table.add_row(*row)
            console.print(f"\n{section['title']}", table)


def print_table(title: str, table: "pd.DataFrame") -> None:
    show([table_section(title, table)])


def render_page(title: str, chapters: Mapping[str, Sequence[Section]]) -> str:
    from plotly.offline import get_plotlyjs

    def source(name: str) -> str:
        return files("tracetune.report").joinpath(name).read_text("utf-8")

    kinds = {kind for part in chapters.values() for section in part for kind in section}
    scripts = [get_plotlyjs()] if "figure" in kinds else []
    scripts += [source("trace.js")] if "trace" in kinds else []
    template = jinja2.Template(source("page.html"), autoescape=True)
    return template.render(
        title=title, chapters=chapters, scripts=scripts, style=source("page.css")
    )


def write_page(path: Path, title: str, chapters: Mapping[str, Sequence[Section]]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(render_page(title, chapters), encoding="utf-8")
    draft.replace(path)
