"""Two studies, and what differs between them."""

import streamlit as st

from tuner.report.comparison import differences, gains_table, traffic_differences
from tuner.report.leaderboard import headline, ranking_text, setup_text, summary
from tuner.store.reader import Store
from tuner.study.results import Study
from views import link
from views.table import show_table


def show(store: Store, study: Study) -> None:
    if not (names := [name for name in store.names() if name != study.spec.name]):
        st.info("There is no other study to compare with.")
        return
    other = store.study(link.choose("The other study", "other", {name: name for name in names}))
    for column, each in zip(st.columns(2, border=True), (study, other), strict=True):
        column.markdown(f"**{headline(each)}**")
        column.text(f"{each.spec.name}: {setup_text(each)}\n{ranking_text(each)}\n\n{summary(each)}")
    st.subheader("What differs", anchor=False)
    if rows := differences(study, other):
        show_table(rows)
    else:
        st.text("Nothing in their set-up.")
    if changes := traffic_differences(study, other):
        st.text("\n".join(changes))
    if rows := gains_table(study, other):
        st.subheader("Gains in the search", anchor=False)
        st.text("Each is on its own study's objective, against its own baseline.")
        show_table(rows)
