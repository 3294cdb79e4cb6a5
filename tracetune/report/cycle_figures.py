"""The figures of the cyclic tasks, each from a command's table."""

from itertools import cycle

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tracetune.report.drawing import COLOURS, grids, label, lines, panels, styled

_UNIT = {"cmin": 0, "cmax": 1}


def interchange(table: pd.DataFrame) -> go.Figure:
    floors = ", ".join(
        f"{name} {v:.0%}" for name, v in table.groupby("label").floor.first().items()
    )
    title = f"{table.task.iloc[0]}: interchange accuracy for each label (floors: {floors})"
    return grids(table, "layer", "position", "iia", "label", title, **_UNIT)


def circular(table: pd.DataFrame) -> go.Figure:
    title = f"{table.task.iloc[0]}: circular probes on new values, with the permuted control dotted"
    own = table.query("probe == 'circular'")
    figure = lines(
        own, "layer", "r2_new_values", "position", "variable", title, "permuted_new_values"
    )
    return figure.update_yaxes(range=[-1, 1.05])


def circles(points: pd.DataFrame) -> go.Figure:
    where = points.variable + " at " + points.position + ", layer " + points.layer.astype(str)
    figure, places = panels(points.assign(where=where), "where")
    for group, row, column in places:
        dots = {"color": group.value.tolist(), "colorscale": "Turbo", "size": 5, "opacity": 0.5}
        centres = group.groupby("name")[["cos", "sin"]].mean()
        for rows, style in (
            (group, {"mode": "markers", "marker": dots}),
            (
                centres,
                {"mode": "text", "text": list(map(label, centres.index)), "textfont_size": 10},
            ),
        ):
            figure.add_scatter(
                x=rows.cos.tolist(), y=rows.sin.tolist(), **style, row=row, col=column
            )
    figure.update_xaxes(range=[-1.5, 1.5]).update_yaxes(range=[-1.5, 1.5])
    title = f"{points.task.iloc[0]}: predicted cosine and sine of held-out values"
    return styled(figure.update_layout(showlegend=False), title, 420)


def fourier(table: pd.DataFrame) -> go.Figure:
    own = table.query("probe == 'fourier' and position == 'last'")
    title = f"{table.task.iloc[0]}: Fourier probes at the last token, R² on new values"
    return grids(own, "period", "layer", "r2_new_values", "variable", title, **_UNIT)


def das(table: pd.DataFrame) -> go.Figure:
    named = table.assign(what=table.variable + " after " + table.after)
    title = f"Learned subspaces in layer {table.layer.iloc[0]}, with random ones dotted"
    figure = lines(named, "rank", "iia", "what", "task", title, "random_subspace")
    return figure.update_yaxes(range=[0, 1.05])


def across(table: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    for (name, rows), colour in zip(table.groupby("subspace", sort=False), cycle(COLOURS)):
        figure.add_bar(
            x=list(map(label, rows.source + " → " + rows.target)),
            y=rows["sum"].tolist(),
            error_y={"array": (1.96 * rows.stderr).tolist(), "thickness": 1, "width": 0},
            name=name,
            marker_color=f"rgb({colour})",
        )
    figure.update_layout(legend_title="subspace", yaxis_title="probability")
    return styled(figure, "Patching between tasks: the target's answer to the source's sum", 420)


def steered(table: pd.DataFrame) -> go.Figure:
    title = "Mean probability of each answer, under each task's best steering"
    return grids(table, "answer", "target", "probability", "task", title, **_UNIT)


def neurons(scores: pd.DataFrame, thresholds: pd.DataFrame) -> go.Figure:
    figure = make_subplots(1, 2, subplot_titles=["neurons", "accuracy with those above zeroed"])
    for (task, own), colour in zip(scores.groupby("task", sort=False), cycle(COLOURS)):
        counts = ((own.score * 40).round() / 40).value_counts().sort_index()
        style = {"name": label(task), "legendgroup": label(task), "line_color": f"rgb({colour})"}
        figure.add_scatter(x=counts.index.tolist(), y=counts.tolist(), **style, row=1, col=1)
        line = thresholds[thresholds.task == task]
        figure.add_scatter(
            x=line.threshold.tolist(),
            y=line.accuracy.tolist(),
            **style,
            showlegend=False,
            row=1,
            col=2,
        )
    figure.update_xaxes(title="score").update_yaxes(type="log", col=1)
    return styled(figure, "Share of each neuron's output that lies in the subspace")


def by_sum(table: pd.DataFrame) -> go.Figure:
    peak = table.activation.abs().groupby([table.task, table.neuron]).transform("max")
    scaled, title = (
        table.assign(activation=table.activation / peak),
        "Top neurons' mean activation, scaled to its peak",
    )
    return grids(scaled, "sum", "neuron", "activation", "task", title, colorscale="RdBu_r", cmid=0)
