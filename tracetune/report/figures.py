"""The figures, as plotly objects."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tracetune.report.drawing import COLOURS, label, panels, styled

if TYPE_CHECKING:
    from tracetune.evaluation.comparison import Comparison
    from tracetune.interpret.lens import Curves, MlpRanking
    from tracetune.interpret.scores import Scores

_Z = 1.96


def heat_map(scores: "Scores") -> go.Figure:
    figure = go.Figure(
        go.Heatmap(
            z=scores.mean.T.tolist(),
            customdata=scores.stderr.T.tolist(),
            colorscale="RdBu_r",
            zmid=0,
            hovertemplate="head %{x}.%{y}: %{z:.3g} ± %{customdata:.2g}<extra></extra>",
        )
    )
    figure.update_layout(xaxis_title="layer", yaxis_title="head")
    title = "Loss of {metric} when a head is patched ({effect} effect)".format(**scores.origin)
    return styled(figure, title, 220 + 14 * scores.mean.shape[1])


def lens(curves: "Curves | Mapping[str, Curves]", position: str = "object") -> go.Figure:
    """A panel for each component, with 95% bands. Several sets of curves get a row each."""
    rows = curves if isinstance(curves, Mapping) else {"": curves}
    tables = {name: one.table().set_index("position").loc[position] for name, one in rows.items()}
    components = list(next(iter(tables.values())).component.unique())
    titles = [f"{component} {name}" for name in tables for component in components]
    figure = make_subplots(
        len(tables), len(components), subplot_titles=titles, vertical_spacing=0.2
    )
    for row, table in enumerate(tables.values(), 1):
        for column, component in enumerate(components, 1):
            tokens = table[table.component == component].groupby("token", sort=False)
            for (token, line), colour in zip(tokens, COLOURS, strict=False):
                traces = _line_with_band(line, str(token), colour, legend=row == column == 1)
                figure.add_traces(traces, row, column)
            figure.update_yaxes(matches=f"y{column if column > 1 else ''}", row=row, col=column)
    figure.update_xaxes(title="layer", row=len(tables))
    figure.update_yaxes(title="probability", col=1)
    return styled(
        figure, f"Logit lens at the {position.replace('_', ' ')}", 140 + 220 * len(tables)
    )


def mlp_scores(ranking: "MlpRanking") -> go.Figure:
    shown = {
        "lens preference": ranking.preference,
        "probability lost to knockout": ranking.knockout,
    }
    figure = make_subplots(1, 2, subplot_titles=list(shown))
    for column, scores in enumerate(shown.values(), 1):
        errors = {"array": (_Z * scores.stderr).tolist(), "thickness": 1, "width": 0}
        bars = go.Bar(
            y=scores.mean.tolist(), error_y=errors, marker_color=f"rgb({COLOURS[0]})", name=""
        )
        figure.add_trace(bars, 1, column)
    figure.update_xaxes(title="layer").update_layout(showlegend=False)
    return styled(figure, "MLPs, with 95% intervals")


def stability(table: pd.DataFrame) -> go.Figure:
    components = list(table.component.unique())
    figure = make_subplots(1, len(components), subplot_titles=components, shared_yaxes=True)
    for (position, rows), colour in zip(table.groupby("position", sort=False), cycle(COLOURS)):
        for column, component in enumerate(components, 1):
            line = rows[rows.component == component]
            style = {"name": position, "line_color": f"rgb({colour})", "showlegend": column == 1}
            figure.add_scatter(
                x=line.cases.tolist(), y=line.correlation.tolist(), row=1, col=column, **style
            )
    figure.update_xaxes(title="cases resampled").update_yaxes(title="correlation", col=1)
    return styled(figure, "Median correlation of a resample's curve with the whole sample's")


def knockout(table: pd.DataFrame) -> go.Figure:
    figure = make_subplots(
        1, 2, subplot_titles=["heads", "MLPs"], column_widths=[3, 1], shared_yaxes=True
    )
    for (part, name), line in table.groupby(["part", "set"], sort=False):
        traced = name == "traced"
        figure.add_scatter(
            x=line.removed.tolist(),
            y=(100 * line["drop"]).tolist(),
            error_y={"array": (100 * _Z * line.stderr).tolist(), "visible": traced},
            name="traced" if traced else "random sets",
            line_color=f"rgb({COLOURS[0 if traced else 4]})",
            showlegend=part == "heads" and name in ("traced", "random 1"),
            row=1,
            col=1 if part == "heads" else 2,
        )
    figure.update_xaxes(title="removed", dtick=1).update_yaxes(title="% of probability lost", col=1)
    return styled(figure, "Knockout of the object's probability, with 95% intervals")


def counts(table: pd.DataFrame) -> go.Figure:
    """Of each kind of failure, stacked by what labelled it."""
    figure = go.Figure()
    for (source, rows), colour in zip(table.groupby("labelled_by", sort=False), cycle(COLOURS)):
        figure.add_bar(
            x=rows.error.tolist(),
            y=rows["count"].tolist(),
            name=source,
            marker_color=f"rgb({colour})",
        )
    return styled(figure.update_layout(barmode="stack", showlegend=True), "Wrong answers by kind")


def hops(table: pd.DataFrame) -> go.Figure:
    shares = table.pivot(index="from", columns="to", values="share").fillna(0)
    grid = {"z": shares.to_numpy().tolist(), "x": list(shares.columns), "y": list(shares.index)}
    figure = go.Figure(
        go.Heatmap(**grid, colorscale="Blues", texttemplate="%{z:.0%}", showscale=False)
    )
    figure.update_layout(xaxis_title="traced back to", yaxis_title="from")
    return styled(figure, "Share of the traces that have each hop")


def history(steps: pd.DataFrame) -> go.Figure:
    shown = {
        "loss": ["train/loss"],
        "accuracy": ["eval/id_accuracy", "eval/ood_accuracy"],
        "preference for the right object": ["lens/mlp_preference", "lens/final_preference"],
        "drift on plain text": ["drift/kl"],
    }
    return _history(steps, shown)


def sae_history(steps: pd.DataFrame) -> go.Figure:
    measures = ("explained_variance", "dead_latents", "loss_recovered")
    return _history(steps, {m.replace("_", " "): list(steps.filter(like=m)) for m in measures})


def _history(steps: pd.DataFrame, shown: dict[str, list[str]]) -> go.Figure:
    shown = {
        title: kept for title, names in shown.items() if (kept := [n for n in names if n in steps])
    }
    figure = make_subplots(1, len(shown), subplot_titles=list(shown))
    for column, names in enumerate(shown.values(), 1):
        for name in names:
            line = steps[name].dropna()
            figure.add_trace(
                go.Scatter(x=line.index.tolist(), y=line.tolist(), name=name), 1, column
            )
    return styled(figure.update_xaxes(title="step"), "Training")


def changes(comparison: "Comparison") -> go.Figure:
    figure = go.Figure()
    runs = comparison.table.dropna(subset="change").groupby("run", sort=False)
    for (name, run), colour in zip(runs, cycle(COLOURS)):
        points = 100 * run[["change", "change_low", "change_high"]].astype(float)
        figure.add_bar(
            x=list(map(label, run.set)),
            y=points.change.tolist(),
            error_y=_bars(points),
            name=label(name),
            marker_color=f"rgb({colour})",
        )
    figure.update_layout(showlegend=True, xaxis_type="category", yaxis_title="percentage points")
    return styled(figure, "Change in accuracy, with paired 95% intervals")


def gains(table: pd.DataFrame) -> go.Figure:
    """Of a study: each method's change in domain against its change out of domain."""
    figure, places = panels(table.query("method != 'base'"), "measure")
    for group, row, column in places:
        for (name, own), colour in zip(group.groupby("method", sort=False), cycle(COLOURS)):
            points = 100 * own.set_index("domain")[["change", "low", "high"]].reindex(["OOD", "ID"])
            x, y = points.change.fillna(0)
            style = {"marker": {"color": f"rgb({colour})", "size": 10}, "showlegend": column == 1}
            figure.add_scatter(
                x=[x],
                y=[y],
                name=label(name),
                mode="markers",
                error_x=_bars(points.loc[["OOD"]]),
                error_y=_bars(points.loc[["ID"]]),
                **style,
                row=row,
                col=column,
            )
    figure.update_xaxes(title="OOD change, in points").update_yaxes(title="ID gain", col=1)
    return styled(figure, "Gain in domain against change out of it, with 95% intervals", 420)


def _bars(points: pd.DataFrame) -> dict[str, list[float]]:
    """From three columns: the values, and the low and high ends of their intervals."""
    value, low, high = points.to_numpy().T
    return {"array": (high - value).tolist(), "arrayminus": (value - low).tolist()}


def _line_with_band(line: pd.DataFrame, name: str, colour: str, legend: bool) -> list[go.Scatter]:
    layers, mean, spread = line.layer.tolist(), line.probability, _Z * line.stderr.fillna(0)
    band = go.Scatter(
        x=layers + layers[::-1],
        y=np.concatenate([mean + spread, (mean - spread).clip(lower=0)[::-1]]).tolist(),
        fill="toself",
        fillcolor=f"rgba({colour}, 0.15)",
        mode="none",
        hoverinfo="skip",
        showlegend=False,
    )
    middle = go.Scatter(
        x=layers, y=mean.tolist(), mode="lines", line_color=f"rgb({colour})", showlegend=legend
    )
    return [trace.update(name=name, legendgroup=name) for trace in (band, middle)]
