"""Showing results in a notebook."""

from html import escape
from typing import TYPE_CHECKING, Any

from tracetune.report.page import Section, render_page

if TYPE_CHECKING:
    import plotly.graph_objects as go


class Pictured:
    """A result that a notebook shows as its figure."""

    def figure(self) -> "go.Figure":
        raise NotImplementedError

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"application/vnd.plotly.v1+json": self.figure().to_plotly_json()}


def framed(section: Section) -> str:
    """In a frame of its own, so that the page's script and style leave the notebook alone."""
    page = escape(render_page("", {"": [section]}))
    style = "width: 100%; height: 760px; border: 0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
