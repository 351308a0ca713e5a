import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np

from rnnbuild.compiler.backends.c.literals import Table
from tests.support import firmware, synthetic_data
from tests.support.assertions import run_in_subprocess
from tests.support.skipping import require_module

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def test_generated_files_are_up_to_date():
    assert (DOCS / "spec.md").read_text("utf-8") == runpy.run_path(DOCS / "make_spec_page.py")["render_page"]()
    assert (DOCS / "speed.svg").read_text("utf-8") == runpy.run_path(DOCS / "make_chart.py")["render_chart"]()


def test_python_examples_run():
    shutil.copytree(ROOT / "specs", "specs")
    pages = "".join((DOCS / name).read_text("utf-8") for name in ("python.md", "cells.md", "exports.md"))
    output = run_in_subprocess("\n".join(re.findall(r"```python\n(.*?)```", pages, re.DOTALL)), without=())
    _, run_label, *_, tflite_label = output.splitlines()
    assert run_label == tflite_label and f"b'{run_label}'" in output


def test_firmware_guide_runs(command):
    blocks = {}
    for kind, code in re.findall(r"```(\w*)\n(.*?)```", (DOCS / "firmware.md").read_text("utf-8"), re.DOTALL):
        blocks[kind] = blocks.get(kind, "") + code
    rng, time = np.random.default_rng(0), np.arange(400)[:, None]
    moves = {"resting": 0 * time, "walking": np.sin(time / 5), "running": 2 * np.sin(time / 2)}
    samples = {move: wave + [1, 0, 0] + rng.normal(size=(400, 3)) / 20 for move, wave in moves.items()}
    lines = (f"{person},{x},{y},{z},{move}" for person in "abcdef" for move in moves for x, y, z in samples[move])
    synthetic_data.write_file("moves.csv", "\n".join([blocks[""].splitlines()[0], *lines]))
    synthetic_data.write_file("moves.yaml", blocks["yaml"] + "train: {epochs: 15}")
    for line in blocks["sh"].splitlines():
        command(*shlex.split(line)[1:])

    counts = np.rint(4096 * np.concatenate([samples["running"][:128], samples["resting"][:128]])).astype(np.int16)
    board = f"""{Table("log", counts)} void show(uint32_t word); static int row;
        int read_accelerometer(int16_t counts[3]) {{
            if (row == 256) return 0;
            for (int i = 0; i < 3; i++) counts[i] = log[3 * row + i];
            return ++row;
        }}
        void report(const char *activity) {{ show((uint32_t)activity[1]); }}""".replace("log", "logged")
    words, _ = firmware.run_on_chip("firmware/c", blocks["c"] + board, "cortex-m0")
    assert len(words) == 5 and (chr(words[0]), chr(words[-1])) == ("u", "e")

    require_module("tflite_micro")
    from tests.support.micro_headers import run_wrapper

    Path("firmware/micro").rename("micro")
    main = f"""{Table("x", samples["walking"][:128].astype(np.float32))} void show(uint32_t word);
        int all() {{ float p[3]; const int status = classify(x, p); show(p[2] > 0.5f); return status; }}"""
    assert run_wrapper(blocks["cpp"] + main).tolist() == [1]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_resolve():
    for page in (*ROOT.glob("*.md"), *DOCS.glob("*.md")):
        for link in re.findall(r'(?<!")\]\((?!http)([^)]+)', page.read_text("utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{page.name}: {link}"
