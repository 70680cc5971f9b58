"""A picture as a Vega-Lite spec. Users' text goes only into its data and its caption, never into an expression."""

from dataclasses import dataclass
from typing import Any

Spec = dict[str, Any]
Rows = list[dict[str, Any]]

GREY = "#8a8f98"
# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a900"]


@dataclass(frozen=True)
class Chart:
    caption: str
    spec: Spec


def chart(caption: str, *layers: Spec, height: int = 340) -> Chart:
    return Chart(caption, {"height": height, "layer": [each for each in layers if each["data"]["values"]]})


def layer(rows: Rows, mark: Spec, **encoding: Any) -> Spec:
    tooltip = [{"field": key} for key in (rows[0] if rows else {})]
    rows = [
        {key: float(f"{each:.4g}") if isinstance(each, float) else each for key, each in row.items()} for row in rows
    ]
    return {"data": {"values": rows}, "mark": mark, "encoding": {**encoding, "tooltip": tooltip}}


def number(field: str, title: str, *, axis: Spec | None = None, **scale: Any) -> Spec:
    encoding = {"field": field, "type": "quantitative", "title": title, "scale": {"zero": False} | scale}
    return encoding | ({"axis": axis} if axis else {})


def category(field: str) -> Spec:
    return {"field": field, "type": "nominal", "title": None, "sort": None, "axis": {"labelLimit": 300}}


def colour(field: str, names: list[str]) -> Spec:
    """The baseline is always grey."""
    others = [name for name in dict.fromkeys(names) if name != "baseline"]
    colours = {name: _PALETTE[place % len(_PALETTE)] for place, name in enumerate(others)}
    colours |= {"baseline": GREY} if "baseline" in names else {}
    legend = {"orient": "bottom", "labelLimit": 300, "columns": 3, "symbolOpacity": 1}
    scale = {"domain": list(colours), "range": list(colours.values())}
    return {"field": field, "type": "nominal", "title": None, "scale": scale, "legend": legend}


def rules(channel: str, encoding: Spec, values: list[float], tint: str = GREY) -> Spec:
    rows = [{encoding["field"]: value} for value in values]
    return layer(rows, {"type": "rule", "color": tint, "strokeDash": [2, 3], "strokeWidth": 1.5}, **{channel: encoding})
