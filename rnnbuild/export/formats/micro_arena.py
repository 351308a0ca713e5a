"""A script, `micro_arena.py MODEL`, that prints the smallest arena in which TFLite Micro can allocate the model.

It runs in a separate process, since the interpreter may abort when its arena is too small.
"""

import os
import sys
from bisect import bisect_left
from pathlib import Path

ALIGNMENT = 16
UPPER_BOUNDS = [1 << bits for bits in range(12, 31, 2)]


def find_min_arena_size(model: bytes) -> int:
    """Return the smallest multiple of `ALIGNMENT` that is sufficient."""
    from tflite_micro import runtime

    def can_allocate(arena_size: int) -> bool:
        if (child := os.fork()) == 0:
            try:
                runtime.Interpreter.from_bytes(model, arena_size=arena_size)
            except RuntimeError:
                os._exit(1)
            os._exit(0)
        return os.waitpid(child, 0)[1] == 0

    upper_bound = next(filter(can_allocate, UPPER_BOUNDS))
    sizes = range(ALIGNMENT, upper_bound + 1, ALIGNMENT)
    return sizes[bisect_left(sizes, True, key=can_allocate)]


if __name__ == "__main__":
    print(find_min_arena_size(Path(sys.argv[1]).read_bytes()))
