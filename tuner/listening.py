"""An address that the user wants a server on."""

import socket

from tuner.errors import InputError


def require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"--port, --host: cannot listen on {port} at `{host}` ({cause}); choose another") from None
