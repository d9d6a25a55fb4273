"""transformers' own forward pass and cache, for every model."""


def plain(config: object) -> bool:
    return False
