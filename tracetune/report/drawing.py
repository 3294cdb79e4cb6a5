"""The style that all figures share, and the layouts that several do."""

from html import escape
from itertools import cycle

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

COLOURS = [
    "37, 99, 235",
    "234, 88, 12",
    "5, 150, 105",
    "147, 51, 234",
    "100, 116, 139",
    "219, 39, 119",
    "202, 138, 4",
]


def label(value: object) -> str:
    """plotly reads tags in its labels, and many names are the user's."""
    return escape(str(value), quote=False)


def styled(figure: go.Figure, title: str, height: int = 360) -> go.Figure:
    figure.update_annotations(font_size=13)
    margin = {"l": 60, "r": 20, "t": 80, "b": 50}
    return figure.update_layout(
        title={"text": label(title), "x": 0, "font_size": 15},
        template="plotly_white",
        height=height,
        margin=margin,
    )


def panels(table: pd.DataFrame, by: str) -> tuple[go.Figure, list[tuple[pd.DataFrame, int, int]]]:
    """A panel for each group, three to a row, and each group with its row and column."""
    groups = dict(list(table.groupby(by, sort=False)))
    columns = 2 if len(groups) == 4 else min(3, len(groups))
    rows = -(-len(groups) // columns)
    names = list(map(label, groups))
    figure = make_subplots(rows, columns, subplot_titles=names, vertical_spacing=0.35 / rows)
    return figure, [(g, i // columns + 1, i % columns + 1) for i, g in enumerate(groups.values())]


def grids(
    table: pd.DataFrame, x: str, y: str, value: str, by: str, title: str, **scale: object
) -> go.Figure:
    """A heat map for each group, on one colour scale."""
    figure, places = panels(table, by)
    for group, row, column in places:
        grid = group.pivot(index=y, columns=x, values=value).loc[
            group[y].unique(), group[x].unique()
        ]
        axes = {"x": list(map(label, grid)), "y": list(map(label, grid.index))}
        figure.add_heatmap(
            z=grid.to_numpy(float).tolist(),
            **axes,
            coloraxis="coloraxis",
            name="",
            row=row,
            col=column,
        )
    figure.update_xaxes(type="category").update_xaxes(title=x, row=row)
    figure.update_yaxes(type="category").update_yaxes(title=y, col=1)
    figure.update_layout(coloraxis={"colorscale": "Blues", **scale})
    return styled(figure, title, 140 + row * min(380, 110 + 16 * table[y].nunique()))


def lines(
    table: pd.DataFrame, x: str, y: str, line: str, by: str, title: str, control: str = ""
) -> go.Figure:
    """A panel for each group, and in it a line for each `line`, with its `control` dotted."""
    figure, places = panels(table, by)
    colours = dict(zip(table[line].unique(), cycle(COLOURS)))
    for group, row, column in places:
        for name, points in group.groupby(line, sort=False):
            for measure in filter(None, (y, control)):
                figure.add_scatter(
                    x=points[x].tolist(),
                    y=points[measure].tolist(),
                    name=label(name),
                    legendgroup=label(name),
                    line={
                        "color": f"rgb({colours[name]})",
                        "dash": "solid" if measure == y else "dot",
                    },
                    mode="lines+markers" if measure == y else "lines",
                    showlegend=measure == y and row == column == 1,
                    row=row,
                    col=column,
                )
    figure.update_xaxes(title=x, row=row).update_yaxes(title=y, col=1)
    return styled(figure, title, 140 + 240 * row)
