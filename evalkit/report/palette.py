"""One colour and one marker for each variant. The marker tells apart what the colour alone might not."""

INK, MUTED, RULE, BAD = "#1c2430", "#5b6675", "#e3e7ec", "#b3362b"
TRUST = "#a86e00"
_MARKERS = "osD^vPXp<>h*d"
# seaborn's colour-blind palette without its grey and yellow, and dark tones that differ in lightness.
_COLOURS = (
    "#0173b2", "#029e73", "#de8f05", "#cc78bc", "#56b4e9", "#d55e00",
    "#332288", "#ca9161", "#882255", "#6b6b00", "#fbafe4", "#30343b",
)  # fmt: skip


def colour(hue: int) -> str:
    return _COLOURS[hue % len(_COLOURS)]


def marker(hue: int) -> str:
    return _MARKERS[hue % len(_MARKERS)]
