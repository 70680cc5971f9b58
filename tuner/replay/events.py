"""Split a stream of bytes into server-sent events, wherever the network cut it."""


class EventSplitter:
    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False
        self._between_events = True

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        # Nearly every read is exactly one event.
        if self._between_events and piece[:6] == b"data: " and piece.find(b"\n") == len(piece) - 2:  # noqa: SIM102
            if piece[-1] == 10 and b"\r" not in piece:
                return [piece[6:-2]]
        if not piece:
            return []
        if self._after_return:
            piece = piece.removeprefix(b"\n")
        self._after_return = piece.endswith(b"\r")
        events = []
        for line in piece.splitlines(keepends=True):
            self._partial.append(line.rstrip(b"\r\n"))
            if line[-1] not in b"\r\n":
                break
            whole = b"".join(self._partial)
            self._partial.clear()
            if whole.startswith(b"data:"):
                self._data.append(whole[5:].removeprefix(b" "))
            elif not whole and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        self._between_events = not (self._partial or self._data or self._after_return)
        return events
