"""Cancel a study, or delete it."""

import time
from collections.abc import Callable

import sqlalchemy as sa

from tuner.errors import InputError
from tuner.store.answers import AnswerFiles
from tuner.store.optuna_storage import delete_search
from tuner.store.queue import end_idle
from tuner.store.reader import Store
from tuner.store.tables import studies
from tuner.study.results import UNFINISHED, Study

_STOP_S = 30


class StillRunning(InputError):
    pass


def cancel(store: Store, name: str) -> Study:
    """Its holder stops at the next heartbeat, which this waits for. A study that has ended is left as it is."""
    store.study(name)
    deadline = time.monotonic() + _STOP_S
    while True:
        with store.transaction() as connection:
            unfinished = sa.update(studies).where(studies.c.name == name, studies.c.state.in_(UNFINISHED))
            if not connection.execute(unfinished.values(cancelling=True)).rowcount:
                break
            if row := store.idle_row(connection, name):
                end_idle(connection, row, None)
                break
        if time.monotonic() > deadline:
            break
        time.sleep(0.3)
    return store.study(name)


def delete(store: Store, name: str, remove_upload: Callable[[], None]) -> None:
    """Its row goes last, so that a deletion that is cut short can be repeated."""
    study = store.study(name)
    with store.transaction() as connection:
        if (row := store.idle_row(connection, name)) is None:
            raise StillRunning(f"the study `{name}` is running; stop it first with `spectune cancel {name}`")
        waiting = sa.update(studies).where(studies.c.id == row.id, studies.c.state.in_(UNFINISHED))
        connection.execute(waiting.values(state="cancelled", holder=None))
    with store.named_errors():
        delete_search(store, name)
    AnswerFiles(study).remove()
    remove_upload()
    with store.transaction() as connection:
        # Not by id, which SQLite gives out again.
        same = sa.delete(studies).filter_by(name=name, created_at=row.created_at, upload=row.upload)
        deleted = connection.execute(same.where(studies.c.state.not_in(UNFINISHED))).rowcount
        if not deleted and connection.scalar(sa.select(studies.c.id).filter_by(name=name)):
            raise StillRunning(f"the study `{name}` was started again while it was being deleted; delete it again")
