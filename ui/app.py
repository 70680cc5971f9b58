"""The leaderboard. Users' text goes only into st.text, st.code and tables, which do not read Markdown."""

import os

import streamlit as st

from tuner.report import exports
from tuner.report.caveats import study_caveats
from tuner.report.explanation import explain
from tuner.report.figures import MARKS, trial_metrics_table, trial_segments_table
from tuner.report.leaderboard import checks_table, leaderboard, ranking_text, setup_text, summary, trial_heading
from tuner.store.reader import Store
from tuner.study.results import Study, Trial

_HEADLINES = {
    "enable": (st.success, "Enable speculation"),
    "leave_off": (st.success, "Leave speculation off"),
    "infeasible": (st.warning, "Nothing meets the constraints"),
    "inconclusive": (st.warning, "No answer yet"),
}
_REFRESH_S = 3


def show_verdict(study: Study) -> None:
    if study.simulated:
        st.warning("Simulated study: these figures say nothing about a real server.")
    alert, headline = _HEADLINES[study.verdict.name] if study.verdict else (st.info, study.state.capitalize())
    alert(f"**{headline}**")
    st.text(summary(study))
    if study.recommended:
        st.code(exports.as_json(study.recommended), language="json", wrap_lines=True)
    if sentences := explain(study).sentences:
        st.text("\n".join(sentences))


def choose_trial(study: Study) -> Trial:
    rows = leaderboard(study)
    st.subheader("Trials", anchor=False)
    st.text(f"{ranking_text(study)} Choose a row for its config and metrics.")
    table = st.dataframe(
        [row for _, row in rows],
        hide_index=True,
        on_select="rerun",
        selection_mode="single-row-required",
        # The selection is a row number, so it starts afresh when the order changes.
        key=f"trials:{study.spec.name}:{[trial.number for trial, _ in rows]}",
    )
    st.text(MARKS)
    return rows[table.selection.rows[0] if table.selection.rows else 0][0]


def show_trial(store: Store, study: Study, trial: Trial) -> None:
    st.subheader("Chosen trial", anchor=False)
    st.text(trial_heading(trial))
    st.code(exports.as_json(trial.speculative_config), language="json", wrap_lines=True)
    tables = {
        "Constraints": checks_table(trial),
        "Metrics": trial_metrics_table(study, trial),
        "Segments": trial_segments_table(study, trial),
    }
    *tabs, command, log = st.tabs([*tables, "Command", "Log"])
    for tab, rows in zip(tabs, tables.values(), strict=True):
        if rows:
            tab.dataframe(rows, hide_index=True)
        else:
            tab.text("None for this trial.")
    command.code(exports.as_shell(study, trial.speculative_config), language="bash", wrap_lines=True)
    log.code(store.log(study.spec.name, trial.number), language=None, height=400)


def show_study(store: Store, name: str) -> None:
    study = store.study(name)
    st.text(setup_text(study))
    show_verdict(study)
    if study.trials:
        show_trial(store, study, choose_trial(study))
    if notes := [*study_caveats(study), *study.notes]:
        st.subheader("Notes", anchor=False)
        for note in notes:
            st.text(note)


def main() -> None:
    st.set_page_config(page_title="spectune", layout="wide")
    store = Store(os.environ.get("SPECTUNE_DB"))
    names = store.names()
    with st.sidebar:
        st.title("spectune", anchor=False)
    if not names:
        st.info("No studies yet. Run `spectune demo --simulate` or `spectune run study.yaml`, then reload this page.")
        return
    name = st.sidebar.selectbox("Study", names)
    running = store.study(name).state == "running"
    st.fragment(show_study, run_every=_REFRESH_S if running else None)(store, name)


main()
