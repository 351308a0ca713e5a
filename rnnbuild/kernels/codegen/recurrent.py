"""Generates the module of one cell: `pack` and `unpack` for its weights, `forward` and `backward` for its steps.

Widths are compile-time constants. The batch size and the sequence lengths are run-time arguments.
"""

from llvmlite import ir

from rnnbuild.graph.equations import Equations
from rnnbuild.kernels.codegen.arguments import RecurrentArguments
from rnnbuild.kernels.codegen.builder import Int, Pointer, define_function, get_argument_types, make_function_type
from rnnbuild.kernels.codegen.effects import GradientMode, build_step_effects
from rnnbuild.kernels.codegen.elementwise import flush_denormals
from rnnbuild.kernels.codegen.layout import BufferLayout, Region
from rnnbuild.kernels.codegen.matmul import MatmulArguments
from rnnbuild.kernels.codegen.packing import generate_pack, generate_unpack
from rnnbuild.kernels.codegen.schedule import KernelSchedule, Phase, schedule_effects
from rnnbuild.kernels.codegen.stages import StageEmitter
from rnnbuild.kernels.codegen.target import CpuTarget


def generate_cell_module(
    equations: Equations, return_sequences: bool, gradient_mode: GradientMode, target: CpuTarget
) -> tuple[ir.Module, BufferLayout]:
    """Return the cell's module and the layout of its buffers. The module must be linked with `parallel_matmul`."""
    step = build_step_effects(equations, return_sequences, gradient_mode)
    schedule = schedule_effects(step.effects)
    layout = BufferLayout(schedule, equations.weights, step.carry_width, target)
    module = ir.Module()
    matmul_type = make_function_type(Pointer, *get_argument_types(MatmulArguments[Pointer, Int]))
    ir.Function(module, matmul_type, "parallel_matmul")
    generate_pack(module, equations.weights, layout, target)
    _generate_pass(module, equations, schedule, layout, target, is_backward=False)
    if schedule.get_stages(Phase.BACKWARD):
        _generate_pass(module, equations, schedule, layout, target, is_backward=True)
        generate_unpack(module, equations.weights, layout, target)
    return module, layout


def _generate_pass(
    module: ir.Module,
    equations: Equations,
    schedule: KernelSchedule,
    layout: BufferLayout,
    target: CpuTarget,
    is_backward: bool,
) -> None:
    """Add `forward` or `backward` to `module`: a loop over chunks, around a loop over their steps."""
    name = "backward" if is_backward else "forward"
    function, args = define_function(module, name, RecurrentArguments[Pointer, Int])
    emitter = StageEmitter(function, args, equations, layout, target)

    def emit_phase(phase: Phase, first_step: Int, stop_step: Int) -> None:
        first_row = args.step_offsets.load_int(first_step)
        stop_row = args.step_offsets.load_int(stop_step)
        emitter.first_rows[Region.STEP] = first_row
        emitter.first_rows[Region.CARRY] = first_row
        for stage in schedule.get_stages(phase):
            nodes = schedule.nodes_by_stage[stage]
            if stage.loop_width:
                emitter.emit_fused_loop(nodes, stage.loop_width, first_row, stop_row)
            else:
                emitter.emit_matmuls(nodes, first_row, stop_row)

    def copy_carry(to_region: bool) -> None:
        # Each shard works on a private copy, to avoid false sharing between threads at every step.
        with function.emit_for_loop(0, args.step_offsets.load_int(1)) as row:
            batch_row = args.batch_carry + args.example_indices.load_int(row) * layout.carry_width
            region_row = args.carry_region + row * layout.row_strides[Region.CARRY]
            source, destination = (batch_row, region_row) if to_region else (region_row, batch_row)
            function.emit_copy(source, destination, layout.carry_width, target.lanes)

    with flush_denormals(function.builder, target.triple):
        copy_carry(to_region=True)
        if is_backward:
            for offset, lanes in function.iterate_blocks(layout.gradients_size, target.lanes):
                (args.weight_gradients + offset).store_vector(function.make_vector(0, lanes))
        with function.emit_for_loop(0, args.step_count, args.steps_per_chunk) as completed_steps:
            chunk_length = (args.step_count - completed_steps).clamp_max(args.steps_per_chunk)
            first_step = args.step_count - completed_steps - chunk_length if is_backward else completed_steps
            stop_step = first_step + chunk_length
            emitter.first_rows[Region.CHUNK] = args.step_offsets.load_int(first_step)
            if is_backward:
                with function.emit_for_loop(0, chunk_length) as steps_from_end:
                    emit_phase(Phase.BACKWARD, stop_step - steps_from_end - 1, stop_step - steps_from_end)
                emit_phase(Phase.EPILOGUE, first_step, stop_step)
            else:
                emit_phase(Phase.PROLOGUE, first_step, stop_step)
                with function.emit_for_loop(first_step, stop_step) as step:
                    emit_phase(Phase.FORWARD, step, step + 1)
        copy_carry(to_region=False)
    function.emit_return()
