import sqlite3
import subprocess
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.search.studies import judged, measured, spec
from tests.support import SPECTUNE
from tuner.errors import InputError
from tuner.store import tables
from tuner.store.database import REVISION
from tuner.store.reader import Store
from tuner.store.writer import StudyWriter
from tuner.study.results import Trial


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "a 100% odd?name.db"), create=True)


def test_the_migrations_give_the_tables_and_leave_optunas_alone(store):
    StudyWriter(store, spec(), {}, []).optuna_storage()
    with store.engine.connect() as connection:
        assert sa.inspect(connection).has_table("studies")
        options = {"include_name": tables.is_ours, "version_table": tables.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_a_trial_comes_back_as_it_went_in(store):
    study = spec(constraints=[{"metric": "e2e_p50_ms", "max": 700}])
    writer = StudyWriter(store, study, {"seed": 0}, ["a note"])
    trials = judged(study, measured(0, [1] * 6), measured(1, [0.5] * 6))
    for trial in trials:
        writer.start_trial(Trial(trial.number, trial.role, trial.speculative_config))
        writer.finish_trial(trial, f"log {trial.number}", {"seed": 0})
    found = store.study("s")
    for trial in found.trials:
        trial.loads["a"].timings = store.timings("s", trial.number, "a")
    assert (found.spec, found.trials, found.notes, store.log("s", 1)) == (study, trials, ["a note"], "log 1")


def test_there_is_never_half_a_trial(store):
    writer, trial = StudyWriter(store, spec(), {}, []), measured(0, [1, 1])
    writer.start_trial(Trial(0, "baseline", None))
    trial.loads["a"].timings[1].position = 0
    with pytest.raises(sa.exc.IntegrityError):
        writer.finish_trial(trial, "", {})
    assert [(each.state, each.loads) for each in store.study("s").trials] == [("running", {})]


def test_one_writer_at_a_time(store):
    writer = StudyWriter(store, spec(), {}, [])
    with pytest.raises(InputError, match="is being run by process"):
        StudyWriter(store, spec(), {}, [])
    writer.close("interrupted")
    StudyWriter(store, spec(), {}, [])
    assert store.study("s").state == "running"


def test_a_reader_does_not_block_the_writer(store):
    with closing(sqlite3.connect(store.url.database)) as reader:
        reader.execute("begin")
        assert reader.execute("select count(*) from spectune_studies").fetchone() == (0,)
        StudyWriter(store, spec(), {}, [])
    assert store.names() == ["s"]


def test_several_processes_may_open_a_new_database_at_once(tmp_path):
    (tmp_path / "new.db").touch()
    command = [SPECTUNE, "list", "--json", "--db", tmp_path / "new.db"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [process.communicate()[0] for process in processes] == ["[]\n"] * 4


def test_a_newer_or_foreign_database_is_left_alone(store, workspace):
    with store.engine.begin() as connection:
        connection.exec_driver_sql("update spectune_version set version_num = '9999'")
    assert "written by a newer spectune" in workspace.run("list", "--db", store.url.database, status=1).stderr
    (workspace.folder / "notes.txt").write_text("not a database " * 20)
    assert "file is not a database" in workspace.run("--db", "notes.txt", "list", status=1).stderr
    assert (workspace.folder / "notes.txt").read_text() == "not a database " * 20
