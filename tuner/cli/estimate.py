def estimate() -> None:
    raise NotImplementedError
