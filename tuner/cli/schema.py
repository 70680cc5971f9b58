def schema() -> None:
    raise NotImplementedError
