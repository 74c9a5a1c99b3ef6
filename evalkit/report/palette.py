"""One colour and one marker for each variant. The marker tells apart what the colour alone might not."""

from functools import cache

INK, MUTED, RULE, BAD = "#1c2430", "#5b6675", "#e3e7ec", "#b3362b"
TRUST = "#a86e00"
_MARKERS = "osD^vPXp<>h*d"


@cache
def _colours() -> list[str]:
    """seaborn's colour-blind palette without its grey and yellow, and dark tones that differ in lightness."""
    import seaborn

    safe = seaborn.color_palette("colorblind").as_hex()
    return [
        *(safe[index] for index in (0, 2, 1, 4, 9, 3)),
        "#332288",
        safe[5],
        "#882255",
        "#6b6b00",
        safe[6],
        "#30343b",
    ]


def colour(hue: int) -> str:
    return _colours()[hue % len(_colours())]


def marker(hue: int) -> str:
    return _MARKERS[hue % len(_MARKERS)]
