def inspect() -> None:
    raise NotImplementedError


def convert() -> None:
    raise NotImplementedError
