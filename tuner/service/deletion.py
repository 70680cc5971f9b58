"""Delete a study with all that was kept for it."""

from tuner.errors import InputError
from tuner.service.uploads import Upload
from tuner.store import removal
from tuner.store.reader import Store


def delete_study(store: Store, name: str, *, on_service: bool) -> None:
    found = store.study(name).upload
    upload = Upload.stored(found) if found else None
    if upload and not on_service and not upload.exists():
        raise InputError(f"the trace of `{name}` is on the service that it was submitted to; name that with --server")
    removal.delete(store, name, upload.remove if upload else lambda: None)
