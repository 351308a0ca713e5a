"""Draws `speed.svg` from the first table of `performance.md`: `python docs/make_chart.py`."""

import re
from pathlib import Path

ROW, LEFT, UNIT, LONGEST = 22, 330, 70, 5.0
TITLE = "Speed of a training step, over the best of Keras, Keras with XLA and PyTorch"
ROWS = re.compile(r"^\| ([A-Z][^|]*) \| (\d+, \d+, \d+, \d+) \|(?:[^|]*\|){4} ([\d.]+) \|", re.MULTILINE)


def render_chart() -> str:
    first_table = Path(__file__).with_name("performance.md").read_text("utf-8").split("###")[1]
    rows, shapes = ROWS.findall(first_table), []
    for index, (cell, sizes, ratio) in enumerate(rows):
        top, width = 52 + ROW * index, UNIT * min(float(ratio), LONGEST)
        suffix = " (truncated)" if float(ratio) > LONGEST else ""
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{cell} ({sizes})</text>',
            f'<rect x="{LEFT}" y="{top}" width="{width:.0f}" height="16" rx="2" fill="#2f81f7"/>',
            f'<text x="{LEFT + width + 6:.0f}" y="{top + 13}">{ratio}×{suffix}</text>',
        ]
    height = 60 + ROW * len(rows)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" style="font: 13px sans-serif">',
            f'<rect width="800" height="{height}" rx="8" fill="#fff"/>',
            f'<text x="400" y="22" text-anchor="middle" font-weight="bold">{TITLE}</text>',
            f'<text x="{LEFT - 8}" y="44" text-anchor="end" fill="#666">Cell (batch, steps, inputs, units)</text>',
            *shapes,
            f'<path d="M{LEFT + UNIT} 48V{height - 8}" stroke="#222" stroke-dasharray="3 3"/>',
            f'<text x="{LEFT + UNIT}" y="44" text-anchor="middle" fill="#666">equal</text>',
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("speed.svg").write_text(render_chart(), "utf-8")
