def init() -> None:
    raise NotImplementedError


def check() -> None:
    raise NotImplementedError
