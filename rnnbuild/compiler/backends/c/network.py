"""Renders the scans and maps of a program's network, each as one C function."""

from collections import Counter

import numpy as np

from rnnbuild.compiler.backends.c.graph_code import GraphCode, get_storage_size
from rnnbuild.compiler.backends.c.literals import format_block
from rnnbuild.compiler.backends.c.workspace import FLOAT_BYTES, Member, Workspace
from rnnbuild.compiler.ir import Map, Program, Scan
from rnnbuild.graph.nodes import Op

L1_CACHE_BYTES = 30_000  # A scan with larger matrices reverses their traversal order at every step.


class NetworkCode:
    """The functions from `w->input` to the logits."""

    def __init__(self, program: Program, workspace: Workspace) -> None:
        self._program = program
        self._workspace = workspace
        self._addresses = {program.network_input: "w->input"}
        self.functions: list[str] = []
        self.map_calls: list[str] = []  # They follow the last step of the scans.
        self.op_counts: Counter[str] = Counter()  # For the estimate of code size.
        for stage in program.network:
            if isinstance(stage, Scan):
                self._add_scan(stage)
            else:
                assert isinstance(stage, Map)
                self._add_map(stage)

    @property
    def logits(self) -> str:
        """The address of the logits. Where each step has logits, these are the latest."""
        return self._addresses[self._program.logits]

    @property
    def step_call(self) -> str:
        """The statement that advances a streaming network by one step."""
        return f"advance_{self._program.scans[-1].name}(w, 0);"

    def render_loops(self, step_count: str, load_input: str, after_step: list[str]) -> list[str]:
        """Return the statements that run the network on a sequence.

        `load_input` stores step `t` in `w->input`, and `after_step` follows each step of the last scan.
        """
        statements = []
        for scan in self._program.scans:
            body = [load_input] if self._program.network_input in scan.nodes else []
            body.append(f"advance_{scan.name}(w, t);")
            if scan is self._program.scans[-1]:
                body += after_step
            if scan.reverse:
                statements += format_block(f"for (int t = {step_count} - 1; t >= 0; t--)", body)
            else:
                statements += format_block(f"for (int t = 0; t < {step_count}; t++)", body)
        return statements + self.map_calls

    def _add_scan(self, scan: Scan) -> None:
        workspace = self._workspace
        for state in scan.states:
            member = workspace.make_array(state.name, get_storage_size(self._program, state))
            self._addresses[state] = workspace.add_state(member)
        reversal_flag = None
        if self._exceeds_cache(scan):
            reversal_flag = workspace.add_state(Member(f"is_reversed_{scan.name}", np.int32))
            self.op_counts["reversal"] += 1
        code = GraphCode(scan.name, self._program, scan.states, scan.outputs, self._addresses, reversal_flag)
        self._addresses[scan.result], result_statements = self._render_result(scan, code)
        body = ["(void)t;", *code.statements, *result_statements, *code.state_updates]
        self._add_function(f"advance_{scan.name}(workspace_t *w, int t)", body, code)

    def _add_map(self, stage: Map) -> None:
        code = GraphCode(stage.name, self._program, {}, [stage.output], self._addresses)
        self._addresses[stage.result] = code.get_address(stage.output)
        self._add_function(f"compute_{stage.name}(workspace_t *w)", code.statements, code)
        self.map_calls.append(f"compute_{stage.name}(w);")

    def _add_function(self, declarator: str, body: list[str], code: GraphCode) -> None:
        self.functions.append("\n".join(format_block(f"NOINLINE_KERNEL void {declarator}", body)))
        self.op_counts.update(code.op_counts)
        if code.scratch_sizes:
            scalar_type = self._workspace.scalar_type
            members = [Member(name, scalar_type, size) for name, size in code.scratch_sizes.items()]
            self._workspace.scratch[code.name] = members

    def _exceeds_cache(self, scan: Scan) -> bool:
        weight_count = sum(self._program.weights[node.name].size for node in scan.nodes if node.op is Op.MATMUL)
        return not self._program.is_quantized and FLOAT_BYTES * weight_count > L1_CACHE_BYTES

    def _render_result(self, scan: Scan, code: GraphCode) -> tuple[str, list[str]]:
        """Return the address of the scan's result, and the statements that update it with one step's output."""
        workspace, width, output = self._workspace, scan.output.width, code.get_address(scan.output)
        if scan.pooling is None:
            if scan.result is self._program.logits:  # They are decoded at once.
                return output, []
            result = workspace.add_buffer(workspace.make_array(scan.name, width, is_per_step=True)) + "[t]"
            return result, [f"copy_values({result}, {output}, {width});"]
        if scan.pooling.kind == "last" and scan.output not in scan.states and output.startswith("w->state."):
            return output, []
        result = workspace.add_state(workspace.make_array(f"pooled_{scan.name}", width))
        return result, [self._render_pooling(scan, code, result)]

    def _render_pooling(self, scan: Scan, code: GraphCode, result: str) -> str:
        """Return the statement that adds one step's output to `result`."""
        assert scan.pooling
        is_quantized, width, output = self._program.is_quantized, scan.output.width, code.get_address(scan.output)

        def add_state(prefix: str, dtype: np.typing.DTypeLike, width: int = 0) -> str:
            return self._workspace.add_state(Member(f"{prefix}_{scan.name}", dtype, width))

        if scan.pooling.kind == "last":
            return f"copy_values({result}, {output}, {width});"
        if scan.pooling.kind == "max":
            return f"update_max({result}, &{add_state('has_values', np.int32)}, {output}, {width});"
        mean = f"{result}, {add_state('low_bits', np.int16, width)}" if is_quantized else result
        if (attention := scan.pooling.attention) is None:
            weight = f"compute_mean_weight(&{add_state('step_count', np.int32)})"
        else:
            max_logit = add_state("max_logit", self._workspace.accumulator_type)
            exp_sum = add_state("exp_sum", np.int64 if is_quantized else np.float32)
            frac_bits = f", {self._program.frac_bits[attention]}" if is_quantized else ""
            weight = (
                f"compute_attention_weight(({code.get_address(attention)})[0], &{max_logit}, &{exp_sum}{frac_bits})"
            )
        return f"update_mean({mean}, {output}, {width}, {weight});"
