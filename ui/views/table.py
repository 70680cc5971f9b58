"""A table of text."""

from typing import Any

import streamlit as st

from tuner.report.figures import MARKS, Table, has_marks

# Left to itself, Streamlit spreads the short columns and cuts off the reasons.
_PIXELS = {"rank": 50, "trial": 50, "gain": 140, "accepted": 80, "margin": 110}
_CHARACTER_PIXELS, _PADDING_PIXELS, _WIDEST_PIXELS = 6.4, 24, 1100


def show_table(rows: Table, **options: Any) -> None:
    columns = {title: st.column_config.TextColumn(width=_width(title, rows)) for title in rows[0]}
    st.dataframe(rows, hide_index=True, column_config=columns, **options)
    if has_marks(rows):
        st.text(MARKS)


def _width(title: str, rows: Table) -> int:
    longest = max(len(title), *(len(row.get(title, "")) for row in rows))
    return _PIXELS.get(title) or min(round(longest * _CHARACTER_PIXELS) + _PADDING_PIXELS, _WIDEST_PIXELS)
