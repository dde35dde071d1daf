"""Loss curves, and their gaps from a reference run, as an SVG."""

import math
from statistics import fmean

REFERENCE, WINDOW = "fp32 master", 20

# Middle tones on no background, which show on light pages and dark ones.
_INK, _COLOURS = "#7d8590", ("#7d8590", "#2f81f7", "#db6d28", "#2da44e")
_WIDTHS = (6, 3.5, 2, 1)  # so that curves which coincide all show
_LEFT, _TOP, _WIDTH, _HEIGHT, _PANEL = 50, 30, 310, 190, 380


def means(losses, window=WINDOW):
    """Of every stretch of `window` steps, by its last step."""
    return {end: fmean(losses[end - window : end]) for end in range(window, len(losses) + 1)}


def gaps(losses, reference, window=WINDOW):
    expected = means(reference, window)
    return {step: mean / expected[step] - 1 for step, mean in means(losses, window).items()}


def draw(losses):
    """`losses` holds every step's, by run."""
    styles = {
        run: f'stroke="{colour}" stroke-width="{width}"'
        for run, colour, width in zip(losses, _COLOURS, _WIDTHS, strict=False)
    }
    curves = [(styles[run], means(each)) for run, each in losses.items()]
    apart = [(styles[run], gaps(each, losses[REFERENCE])) for run, each in losses.items() if run != REFERENCE]
    percent = [(style, {step: 100 * gap for step, gap in line.items()}) for style, line in apart]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _PANEL} 260" width="{2 * _PANEL}" '
        f'font-family="sans-serif" font-size="12" fill="{_INK}">',
        *_panel(_LEFT, f"Loss, mean of {WINDOW} steps", curves),
        *_panel(_LEFT + _PANEL, f"Its gap from {REFERENCE}, %", percent, including=[0]),
    ]
    for row, (run, style) in enumerate(styles.items()):
        x, y = _LEFT + _WIDTH - 92, _TOP + 14 + 16 * row
        parts += [f'<path d="M{x} {y}h24" {style}/>', _text(x + 30, y + 4, run, "start")]
    return "\n".join([*parts, "</svg>\n"])


def _panel(left, title, lines, including=()):
    values = [*including, *(value for _, line in lines for value in line.values())]
    ticks, last = _ticks(min(values), max(values)), max(lines[0][1])

    def x(step):
        return round(left + _WIDTH * step / last, 1)

    def y(value):
        return round(_TOP + _HEIGHT * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1)

    yield _text(left, _TOP - 12, title, "start")
    for tick in ticks:
        yield f'<path d="M{left} {y(tick)}h{_WIDTH}" stroke="{_INK}" opacity="{0.25 if tick else 0.8}"/>'
        yield _text(left - 6, y(tick) + 4, f"{tick:g}", "end")
    yield from (_text(x(tick), _TOP + _HEIGHT + 16, f"{tick:g}") for tick in _ticks(0, last) if tick <= last)
    yield _text(x(last / 2), _TOP + _HEIGHT + 33, "step")
    for style, line in lines:
        points = " ".join(f"{x(step)},{y(value)}" for step, value in line.items())
        yield f'<polyline points="{points}" fill="none" stroke-linejoin="round" {style}/>'


def _ticks(low, high):
    """A few round numbers that span both."""
    least = (high - low) / 6 or 1
    power = 10 ** math.floor(math.log10(least))
    spacing = next(each * power for each in (1, 2, 5, 10) if each * power >= least)
    first = math.floor(low / spacing)
    return [spacing * each for each in range(first, max(math.ceil(high / spacing), first + 1) + 1)]


def _text(x, y, words, anchor="middle"):
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{words}</text>'
