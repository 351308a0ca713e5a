"""Generates the thread pool's lock-free work queue. It is native code, so dispatch takes under a microsecond.

A work item is a row of int64: a function's address and its arguments. The submitting thread also runs items, and waits
only for those that a worker has claimed. So a worker that wakes late, or is descheduled, does not delay it.
"""

import ctypes
import os
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from rnnbuild.kernels.codegen.builder import (
    INT64,
    POINTER,
    FunctionBuilder,
    Int,
    Pointer,
    define_function,
    get_argument_types,
    make_function_type,
)
from rnnbuild.kernels.codegen.elementwise import flush_denormals
from rnnbuild.kernels.codegen.matmul import MatmulArguments, compile_matmul
from rnnbuild.kernels.codegen.target import CpuTarget, JitLibrary

WORK_ITEM_SIZE = 24  # Every item is padded to this. A function ignores the arguments after those that it declares.
MAX_IDLE_POLLS = 1500  # About a millisecond, which covers the gaps between a small model's kernel calls.
MAX_MATMUL_PARTITIONS = 8
MIN_PARALLEL_MACS = 30_000  # A matmul with fewer multiply-accumulates runs on one thread.


class QueueField(IntEnum):
    """The indices in the queue's int64 array. Each counter that several threads write is on its own cache line."""

    ITEMS = 0
    THREAD_COUNT = 1
    UNCLAIMED_COUNT = 2
    UNFINISHED_COUNT = 8
    SIZE = 16


class WorkerArguments[Address, Integer](NamedTuple):
    queue: Address
    thread_index: Integer


class SubmitArguments[Address, Integer](NamedTuple):
    queue: Address
    items: Address
    item_count: Integer


@cache
def compile_work_queue(target: CpuTarget) -> JitLibrary:
    """Return a library with `poll_queue`, `submit_and_wait` and `parallel_matmul`."""
    yield_cpu = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    external_addresses = {
        "yield_cpu": ctypes.cast(yield_cpu, ctypes.c_void_p).value or 0,
        "matmul": compile_matmul(target).get_address("matmul"),
    }
    module = ir.Module()
    ir.Function(module, make_function_type(), "yield_cpu")
    ir.Function(module, make_function_type(*get_argument_types(MatmulArguments[Pointer, Int])), "matmul")
    _generate_poll_queue(module, target)
    _generate_submit_and_wait(module)
    _generate_parallel_matmul(module, target)
    return JitLibrary(module, target, **external_addresses)


def _generate_poll_queue(module: ir.Module, target: CpuTarget) -> None:
    """Add a worker's loop, which returns after MAX_IDLE_POLLS consecutive polls that found no item."""
    function, args = define_function(module, "poll_queue", WorkerArguments[Pointer, Int])
    idle_polls = function.declare_variable(function.make_int(0))
    with (
        flush_denormals(function.builder, target.triple),
        function.emit_while_loop(idle_polls, MAX_IDLE_POLLS) as idle_count,
    ):
        idle_polls.store_value(idle_count + 1)
        with function.builder.if_then(args.thread_index < _load_field(args.queue, QueueField.THREAD_COUNT)):
            had_item = _emit_run_next_item(function, args.queue)
            idle_polls.store_value(function.make_int(0).select_if(had_item, idle_polls.load_value()))
        function.emit_call(module.get_global("yield_cpu"))
    function.emit_return()


def _generate_submit_and_wait(module: ir.Module) -> None:
    """Add the function that publishes items, runs those that no worker claims, and returns when all have finished."""
    function, args = define_function(module, "submit_and_wait", SubmitArguments[Pointer, Int])
    builder = function.builder
    builder.store(args.items.ir, _locate_field(args.queue, QueueField.ITEMS))
    for field in (QueueField.UNFINISHED_COUNT, QueueField.UNCLAIMED_COUNT):
        builder.atomic_rmw("xchg", _locate_field(args.queue, field), args.item_count.ir, "release")
    finished_count = function.declare_variable(function.make_int(0))
    with function.emit_while_loop(finished_count, args.item_count):
        with builder.if_then(builder.not_(_emit_run_next_item(function, args.queue))):
            function.emit_call(module.get_global("yield_cpu"))
        finished_count.store_value(args.item_count - _load_field(args.queue, QueueField.UNFINISHED_COUNT))
    function.emit_return()


def _emit_run_next_item(function: FunctionBuilder, queue: Pointer) -> ir.Value:
    """Try to claim and run one item. Return whether any was unclaimed, even if another thread claimed it first."""
    builder = function.builder
    unclaimed_count = _load_field(queue, QueueField.UNCLAIMED_COUNT)
    with builder.if_then(function.make_int(0) < unclaimed_count):
        counter = _locate_field(queue, QueueField.UNCLAIMED_COUNT)
        exchange = builder.cmpxchg(counter, unclaimed_count.ir, (unclaimed_count - 1).ir, "acquire", "monotonic")
        is_claimed = builder.extract_value(exchange, 1)
        with builder.if_then(is_claimed):
            items = Pointer(builder, builder.load(_locate_field(queue, QueueField.ITEMS), typ=POINTER))
            address, *arguments = (
                items.load_int((unclaimed_count - 1) * WORK_ITEM_SIZE + index) for index in range(WORK_ITEM_SIZE)
            )
            callee_type = make_function_type(*[Int] * len(arguments))
            function.emit_call(builder.inttoptr(address.ir, callee_type.as_pointer()), *arguments)
            builder.atomic_rmw("sub", _locate_field(queue, QueueField.UNFINISHED_COUNT), INT64(1), "release")
    return function.make_int(0) < unclaimed_count


def _generate_parallel_matmul(module: ir.Module, target: CpuTarget) -> None:
    """Add `parallel_matmul(queue, *MatmulArguments)`, which runs on the calling thread if `queue` is null.

    The threads split the panels of `b`, so that each keeps its own part of the weights in its cache.
    """
    matmul = module.get_global("matmul")
    argument_types = get_argument_types(MatmulArguments[Pointer, Int])
    function = FunctionBuilder(module, "parallel_matmul", make_function_type(Pointer, *argument_types))
    builder = function.builder
    queue = Pointer(builder, function.ir.args[0])
    args: MatmulArguments[Pointer, Int] = MatmulArguments._make(function.wrap_arguments(argument_types, start=1))

    items = builder.alloca(INT64, MAX_MATMUL_PARTITIONS * WORK_ITEM_SIZE)
    mac_count = args.row_count * args.depth * args.vector_count * target.lanes
    has_no_queue = builder.icmp_unsigned("==", builder.ptrtoint(queue.ir, INT64), INT64(0))
    with builder.if_else(builder.or_(has_no_queue, mac_count < MIN_PARALLEL_MACS)) as (serial, parallel):
        with serial:
            function.emit_call(matmul, *args)
        with parallel:
            partition_count = _load_field(queue, QueueField.THREAD_COUNT).clamp_max(MAX_MATMUL_PARTITIONS)
            panel_count = (args.vector_count + (target.vectors_per_panel - 1)) // target.vectors_per_panel
            with function.emit_for_loop(0, partition_count) as partition:
                first_panel, stop_panel = (panel_count * (partition + end) // partition_count for end in (0, 1))
                stop_vector = (stop_panel * target.vectors_per_panel).clamp_max(args.vector_count)
                partition_args = args._replace(
                    vector_count=stop_vector - first_panel * target.vectors_per_panel,
                    b=args.b + first_panel * args.b_panel_stride,
                    c=args.c + first_panel * target.panel_width,
                )
                for index, value in enumerate([matmul, *(argument.ir for argument in partition_args)]):
                    integer = value if value.type == INT64 else builder.ptrtoint(value, INT64)
                    builder.store(integer, builder.gep(items, [(partition * WORK_ITEM_SIZE + index).ir]))
            submit_args = SubmitArguments(queue=queue.ir, items=items, item_count=partition_count.ir)
            builder.call(module.get_global("submit_and_wait"), submit_args)
    function.emit_return()


def _locate_field(queue: Pointer, field: QueueField) -> ir.Value:
    return (queue + 2 * field).ir  # An int64 is two floats wide.


def _load_field(queue: Pointer, field: QueueField) -> Int:
    return Int(queue.builder, queue.builder.load_atomic(_locate_field(queue, field), "acquire", 8, typ=INT64))
