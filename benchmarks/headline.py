"""Draws the README's chart. A test checks its figures against docs/performance.md."""

from pathlib import Path
from typing import NamedTuple

TARGET = Path(__file__).parents[1] / "docs/images/speed.svg"


class Bar(NamedTuple):
    job: str
    speed: str
    peer: str
    gib: str
    peers_gib: str


BARS = [
    Bar("Qwen3.5-0.8B, all weights", "1.64", "Unsloth", "16.5", "17.2"),
    Bar("Qwen3.5-4B, LoRA", "1.33", "Unsloth", "25.5", "43.7"),
    Bar("The same with FP8", "1.75", "Unsloth", "29.3", "43.7"),
    Bar("Qwen3.5-4B, LoRA, images", "1.44", "Unsloth", "27.8", "48.3"),
    Bar("The same with DPO", "2.34", "Unsloth", "29.9", "51.9"),
    Bar("Gemma 4 E2B, LoRA", "1.35", "Unsloth", "31.7", "34.7"),
    Bar("Qwen3-30B-A3B, 12 layers, LoRA", "1.49", "Unsloth", "25.0", "28.2"),
    Bar("Qwen3-0.6B, all weights", "1.41", "compiled TRL", "13.7", "14.7"),
    Bar("The same with FP8", "1.54", "compiled TRL", "13.7", "14.7"),
    Bar("Qwen3-0.6B, a 32K document, cuDNN", "1.04", "Unsloth", "33.1", "43.3"),
    Bar("Llama-3.1-8B, LoRA, 2 micro-batches", "1.14", "Unsloth", "27.9", "46.7"),
    Bar("The same with FP8, 1 micro-batch", "1.72", "Unsloth", "34.9", "46.7"),
    Bar("DPO on Qwen3-0.6B, warmed up", "2.75", "TRL with Liger", "13.5", "50.3"),
]
_LEFT, _UNIT, _ROW, _TOP = 265, 100, 26, 30
_INK, _BLUE = "#7d8590", "#2f81f7"  # middle tones, which show on light pages and dark ones


def draw():
    height, width = _TOP + _ROW * len(BARS) + 6, 900
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="13" fill="{_INK}">',
        f'<text x="{_LEFT}" y="16">Speed; the line is the fastest peer</text>',
        f'<text x="{width - 4}" y="16" text-anchor="end">GiB, and the peer\'s</text>',
    ]
    for row, bar in enumerate(BARS):
        top, length = _TOP + _ROW * row, round(_UNIT * float(bar.speed), 1)
        parts += [
            f'<text x="{_LEFT - 8}" y="{top + 14}" text-anchor="end">{bar.job}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length}" height="18" rx="2" fill="{_BLUE}"/>',
            f'<text x="{_LEFT + length + 8:g}" y="{top + 14}">'
            f'<tspan font-weight="bold" fill="{_BLUE}">{bar.speed}&#215;</tspan> {bar.peer}</text>',
            f'<text x="{width - 4}" y="{top + 14}" text-anchor="end">{bar.gib} / {bar.peers_gib}</text>',
        ]
    parts.append(f'<path d="M{_LEFT + _UNIT} {_TOP - 6}V{height - 6}" stroke="{_INK}" stroke-width="1.5"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    TARGET.write_text(draw())
