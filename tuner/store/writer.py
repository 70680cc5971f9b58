"""Write one study, as the only process that does."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec
import sqlalchemy as sa

from tuner.errors import InputError
from tuner.store import tables
from tuner.store.database import SQLITE_OPTIONS
from tuner.store.lease import live_holder, this_process
from tuner.store.reader import Store
from tuner.study.results import Progress, StudyState, Trial, Verdict
from tuner.study.schema import StudySpec
from tuner.study.secrets import without_secrets

if TYPE_CHECKING:
    import optuna


def already_running(name: str, holder: str) -> InputError:
    return InputError(f"the study `{name}` is being run by {holder}; wait for it, or give this one another `name`")


class StudyWriter:
    def __init__(self, store: Store, spec: StudySpec, setup: dict[str, Any], notes: list[str]) -> None:
        """Create the study, or take over one that nobody is running."""
        self._store = store
        stored = spec.model_copy(update={"engine": without_secrets(spec.engine)}).model_dump(mode="json")
        values: dict[str, Any] = {"spec": stored, "setup": setup, "notes": notes, "state": "running", "verdict": None}
        values |= {"holder": this_process(), "heartbeat": time.time(), "progress": None, "reason": None}
        named = tables.studies.c.name == spec.name
        try:
            with store.engine.begin() as connection:
                row = connection.execute(sa.select(tables.studies).where(named)).one_or_none()
                if row is None:
                    created = {"name": spec.name, "created_at": datetime.now(UTC)}
                    connection.execute(sa.insert(tables.studies).values(values | created))
                elif holder := live_holder(row.holder, row.heartbeat):
                    raise already_running(spec.name, holder)
                else:
                    unchanged = tables.studies.c.holder.is_not_distinct_from(row.holder)
                    if not connection.execute(
                        sa.update(tables.studies).where(named, unchanged).values(values)
                    ).rowcount:
                        raise already_running(spec.name, "another process")
                self._id: int = connection.execute(sa.select(tables.studies.c.id).where(named)).scalar_one()
                self._interrupt_running_trials(connection)
        except sa.exc.IntegrityError:
            raise already_running(spec.name, "another process") from None

    def optuna_storage(self) -> "optuna.storages.RDBStorage":
        import optuna

        url = self._store.url
        options = dict(SQLITE_OPTIONS) if url.get_backend_name() == "sqlite" else None
        return optuna.storages.RDBStorage(url.render_as_string(hide_password=False), engine_kwargs=options)

    def start_trial(self, trial: Trial) -> None:
        values = _columns(trial) | {"study_id": self._id, "started_at": datetime.now(UTC), "log": ""}
        with self._store.engine.begin() as connection:
            connection.execute(sa.insert(tables.trials).values(values))

    def heartbeat(self, progress: Progress, log: str | None) -> None:
        """Renew the lease, and let `status` and `logs` follow the running trial."""
        with self._store.engine.begin() as connection:
            self._update(connection, heartbeat=time.time(), progress=msgspec.to_builtins(progress))
            if log is not None:
                connection.execute(sa.update(tables.trials).where(self._is_trial(progress.trial)).values(log=log))

    def finish_trial(self, trial: Trial, log: str, setup: dict[str, Any], rejudged: Sequence[Trial] = ()) -> None:
        """One transaction, so that there is never half a trial. `rejudged` are earlier trials that it bears on."""
        with self._store.engine.begin() as connection:
            for each in rejudged:
                connection.execute(sa.update(tables.trials).where(self._is_trial(each.number)).values(_columns(each)))
            update = sa.update(tables.trials).where(self._is_trial(trial.number)).values(_columns(trial) | {"log": log})
            trial_id = connection.execute(update.returning(tables.trials.c.id)).scalar_one()
            for name, load in trial.loads.items():
                values = {"trial_id": trial_id, "name": name, "metrics": load.metrics, "segments": load.segments}
                load_id = connection.scalar(sa.insert(tables.loads).values(values).returning(tables.loads.c.id))
                if rows := [msgspec.structs.asdict(timing) | {"load_id": load_id} for timing in load.timings]:
                    connection.execute(sa.insert(tables.requests), rows)
            self._update(connection, setup=setup, heartbeat=time.time())

    def close(self, state: StudyState, *, verdict: Verdict | None = None, reason: str | None = None) -> None:
        with self._store.engine.begin() as connection:
            self._interrupt_running_trials(connection)
            found = msgspec.to_builtins(verdict)
            self._update(connection, state=state, verdict=found, reason=reason, holder=None, progress=None)

    def _update(self, connection: sa.Connection, **values: Any) -> None:
        connection.execute(sa.update(tables.studies).where(tables.studies.c.id == self._id).values(values))

    def _is_trial(self, number: int) -> sa.ColumnElement[bool]:
        return sa.and_(tables.trials.c.study_id == self._id, tables.trials.c.number == number)

    def _interrupt_running_trials(self, connection: sa.Connection) -> None:
        running = sa.update(tables.trials).where(
            tables.trials.c.study_id == self._id, tables.trials.c.state == "running"
        )
        connection.execute(running.values(state="interrupted"))


def _columns(trial: Trial) -> dict[str, Any]:
    return {field: msgspec.to_builtins(getattr(trial, field)) for field in Trial.__struct_fields__ if field != "loads"}
