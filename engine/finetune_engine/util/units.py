"""Sizes, counts and durations, written the same way everywhere."""

MIB = 2**20
GIB = 2**30


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide, and round up."""
    return -(-dividend // divisor)


def format_bytes(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def format_parameters(count: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= size:
            return f"{count / size:.3g}{unit}"
    return str(count)


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_time_range(low: float, high: float) -> str:
    """No more exact than an estimate deserves."""
    unit, size = ("days", 86400) if high > 4 * 86400 else ("h", 3600) if high > 3 * 3600 else ("min", 60)
    return "under 1 min" if high < 60 else f"{max(1, round(low / size))}–{max(2, round(high / size))} {unit}"
