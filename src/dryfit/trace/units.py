"""Sizes as people read them."""


def format_bytes(count: int, signed: bool = False) -> str:
    sign = "+" if signed and count else ""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(count) >= size:
            return f"{count / size:{sign},.2f} {unit}"
    return f"{count:{sign}} B"
