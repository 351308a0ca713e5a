"""Builds exported C into programs, for the host and for emulated Cortex-M chips, and runs them."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

from rnnbuild.compiler.backends.c.literals import Table, format_string
from rnnbuild.compiler.backends.c.toolchain import CORTEX_M4_FLAGS, MIN_SIZE_FLAGS
from tests.support.skipping import skip_or_fail

STRICT_FLAGS = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
SANITIZER_FLAGS = "-std=c99", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
BOARDS = {
    "cortex-m4": (CORTEX_M4_FLAGS, ["-M", "mps2-an386"]),
    "cortex-m0": (("-mcpu=cortex-m0", "-mthumb"), ["-M", "microbit", "-global", "nrf51-soc.sram-size=65536"]),
}
MEMORY_MAP = """
MEMORY { flash : ORIGIN = 0, LENGTH = 256K  ram : ORIGIN = 0x20000000, LENGTH = 64K }
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) *(.ARM.exidx*) } > flash
    .bss : { *(.bss*) } > ram
}
"""
# Starts the chip, and prints through semihosting. The stack is filled with a pattern, to measure its use afterwards.
BARE_METAL_RUNTIME = r"""
#include <stdint.h>
#define STACK_TOP ((volatile uint32_t *)0x20010000)
int main(void);
static void call_host(int request, const void *argument) {
    register int r0 __asm__("r0") = request;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}
void show(uint32_t word) {
    static char line[10];
    for (int i = 0; i < 8; i++) line[i] = "0123456789abcdef"[word >> (28 - 4 * i) & 15];
    line[8] = '\n';
    call_host(4, line);
}
static void exit_emulator(void) { call_host(0x18, (void *)0x20026); }
static void handle_reset(void) {
    volatile uint32_t *word;
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
#endif
    for (word = STACK_TOP - 1024; word < STACK_TOP - 8; word++) *word = 0xC0FFEE;
    main();
    for (word = STACK_TOP - 1024; *word == 0xC0FFEE;) word++;
    show((uint32_t)(STACK_TOP - word) * 4);
    exit_emulator();
}
__attribute__((section(".vectors"), used)) static const void *const vectors[] = {
    (void *)STACK_TOP, handle_reset, exit_emulator, exit_emulator};
"""
HOSTED_RUNTIME = r"""
#include <stdint.h>
#include <stdio.h>
void show(uint32_t word) { printf("%08lx\n", (unsigned long)word); }
"""


def require_programs(*programs):
    """Skip the test if any of `programs` is missing, or fail it in CI, which installs them all."""
    if missing := [name for name in programs if not shutil.which(name)]:
        skip_or_fail(f"{missing[0]} is not installed")


def run_command(*command):
    """Return the standard output and the standard error of `command`, which must succeed."""
    process = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120, check=False)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout + process.stderr


def generate_caller(inputs, output_sizes, entry_point="run", output_type="float", before=""):
    """Return a C program that prints the output for each input. Arrays have their exact size, for the sanitiser."""
    lines = ['#include "model.h"', "#include <string.h>", "void show(uint32_t word);", "static model_workspace w;"]
    lines += ["int main(void) {", before]
    copy_bits = "memcpy(&bits, out + i, 4)" if output_type == "float" else "bits = (uint32_t)out[i]"
    for model_input, size in zip(inputs, output_sizes, strict=True):
        if isinstance(model_input, str):
            table, arguments = "", format_string(model_input)
        else:
            table, arguments = Table("x", model_input), f"x, {len(model_input)}"
        lines += [
            f"{{ {table} static {output_type} out[{size}]; uint32_t bits;",
            f"if (model_{entry_point}(&w, {arguments}, out)) return 1;",
            f"for (int i = 0; i < {size}; i++) {{ {copy_bits}; show(bits); }} }}",
        ]
    return "\n".join([*lines, "return 0;", "}", ""])


def run_on_host(directory, main, compiler="gcc", *flags):
    """Return the words that `main` prints, when linked with the export in `directory`."""
    require_programs(compiler)
    Path("main.c").write_text(main)
    Path("hosted.c").write_text(HOSTED_RUNTIME)
    sources = "main.c", "hosted.c", Path(directory, "model.c")
    run_command(compiler, *STRICT_FLAGS, *flags, f"-I{directory}", *sources, "-o", "hosted")
    return parse_words(run_command("./hosted"))


def run_on_chip(directory, main, chip, *defines):
    """Return the words that `main` prints, and the bytes of stack that it uses."""
    require_programs("arm-none-eabi-gcc", "qemu-system-arm")
    cpu_flags, board = BOARDS[chip]
    for name, text in {"main.c": main, "start.c": BARE_METAL_RUNTIME, "map.ld": MEMORY_MAP}.items():
        Path(name).write_text(text)
    sources = "main.c", "start.c", *Path(directory).glob("*.c")
    flags = *cpu_flags, *defines, *MIN_SIZE_FLAGS, *STRICT_FLAGS[:-1], "-nostartfiles", "-Tmap.ld", f"-I{directory}"
    run_command("arm-none-eabi-gcc", *flags, *sources, "-o", "chip.elf")
    words = parse_words(run_command("qemu-system-arm", *board, "-nographic", "-semihosting", "-kernel", "chip.elf"))
    return words[:-1], words[-1]


def links_float_arithmetic():
    """Return whether the last program of `run_on_chip` has any of the compiler's floating-point routines."""
    return bool(re.search(r"__aeabi_(\w2)?[fd]", run_command("arm-none-eabi-nm", "chip.elf")))


def parse_words(output):
    return np.array([int(line, 16) for line in output.split()], np.uint32)
