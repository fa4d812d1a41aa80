class Primitive:
    pass


def _get_cache_prim(cls):
    return cls
