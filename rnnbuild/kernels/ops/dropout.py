"""Dropout in one pass. A hash of each element's index decides whether it is dropped, so no mask is stored."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from rnnbuild.kernels.codegen.builder import INT32, Int, Pointer, Vector, define_function
from rnnbuild.kernels.codegen.target import CpuTarget, JitLibrary, get_host_target
from rnnbuild.kernels.runtime import buffers
from rnnbuild.kernels.runtime.buffers import FLOAT_BYTES, FloatArray, get_address
from rnnbuild.kernels.runtime.thread_pool import acquire_thread_pool, run_work_items

MIN_ELEMENTS_PER_THREAD = 100_000
HASH_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)  # 2**32 / golden ratio, and MurmurHash3's finaliser's.
HASH_SHIFT = 15


class DropoutArguments[Address, Integer](NamedTuple):
    outputs: Address
    inputs: Address
    scale: Address  # One float, by which the retained elements are multiplied.
    element_count: Integer
    first_index: Integer  # The index that is hashed for the first element.
    seed: Integer
    threshold: Integer  # An element is retained if its 32-bit hash is below this.


def apply_dropout(values: FloatArray, rate: float, seed: int, first_index: int, max_threads: int) -> FloatArray:
    """Return `values` after dropout. The mask depends only on `seed` and each flat index plus `first_index`."""
    function_address = _compile_dropout(get_host_target()).get_address("dropout")
    outputs = buffers.allocate_aligned(*values.shape)
    scale = np.array([1 / (1 - rate)], np.float32)
    output_address, input_address, scale_address = map(get_address, (outputs, values, scale))
    thread_count = max(1, min(max_threads, values.size // MIN_ELEMENTS_PER_THREAD))
    items = []
    for start, stop in pairwise(values.size * index // thread_count for index in range(thread_count + 1)):
        arguments = DropoutArguments(
            outputs=output_address + FLOAT_BYTES * start,
            inputs=input_address + FLOAT_BYTES * start,
            scale=scale_address,
            element_count=stop - start,
            first_index=first_index + start,
            seed=seed,
            threshold=round((1 - rate) * (2**32 - 1)),
        )
        items.append((function_address, *arguments))
    with acquire_thread_pool(thread_count) as pool:
        run_work_items(items, pool)
    return outputs


@cache
def _compile_dropout(target: CpuTarget) -> JitLibrary:
    module = ir.Module()
    function, args = define_function(module, "dropout", DropoutArguments[Pointer, Int])
    builder = function.builder

    def emit_loop(start: Int | int, stop: Int, lanes: int) -> None:
        hash_type = ir.VectorType(INT32, lanes)

        def broadcast_int(value: Int) -> ir.Value:
            first_lane = builder.insert_element(hash_type(None), builder.trunc(value.ir, INT32), INT32(0))
            return builder.shuffle_vector(first_lane, first_lane, hash_type(None))

        with function.emit_for_loop(start, stop, lanes) as index:
            hashes = builder.add(broadcast_int(args.first_index + index), hash_type(list(range(lanes))))
            for multiplier in HASH_MULTIPLIERS:
                hashes = builder.xor(builder.mul(hashes, hash_type([multiplier] * lanes)), broadcast_int(args.seed))
                hashes = builder.xor(hashes, builder.lshr(hashes, hash_type([HASH_SHIFT] * lanes)))
            scaled = (args.inputs + index).load_vector(lanes) * args.scale.load_broadcast(lanes)
            is_retained = builder.icmp_unsigned("<", hashes, broadcast_int(args.threshold))
            result = builder.select(is_retained, scaled.ir, function.make_vector(0, lanes).ir)
            (args.outputs + index).store_vector(Vector(builder, result))

    tail_start = args.element_count // target.lanes * target.lanes
    emit_loop(0, tail_start, target.lanes)
    emit_loop(tail_start, args.element_count, 1)
    function.emit_return()
    return JitLibrary(module, target)
