"""Renders the stages of a program as TFLite operators, for both LiteRT and TFLite Micro."""

from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from rnnbuild.compiler.backends.tflite.builder import DYNAMIC, Subgraph, Tensor
from rnnbuild.compiler.backends.tflite.loops import BLOCK_SIZE, LoopValues, build_scan, divide_rounding_up
from rnnbuild.compiler.backends.tflite.ops import Integers, NodeRenderer, Values, render_integers
from rnnbuild.compiler.interpreter import compute_initial_states
from rnnbuild.compiler.ir import (
    Argmax,
    EdgePolicy,
    Fork,
    Frame,
    Map,
    Merge,
    Normalize,
    Program,
    Scan,
    Stage,
    TokenLookup,
    Viterbi,
)
from rnnbuild.data.text.bio_tags import FORBIDDEN
from rnnbuild.data.text.tokenizer import SHAPE_COUNT, UNKNOWN_ID
from rnnbuild.graph.nodes import Node
from rnnbuild.utils.arrays import round_up


@dataclass(frozen=True)
class Runtime:
    """The differences between the graphs for two runtimes."""

    use_int16: bool  # Whether a quantised program computes in 16 bits.
    block_size: int  # The number of steps in a block of a sequence tensor, or 1 for no blocks. See `loops`.
    masks_padding: bool  # Whether loops skip the token id 0. Otherwise the caller passes the number of tokens.


LITERT = Runtime(use_int16=False, block_size=BLOCK_SIZE, masks_padding=True)
MICRO = Runtime(use_int16=True, block_size=1, masks_padding=False)


@dataclass
class StageRenderer:
    """Adds stages to `graph`, and records their results in `values`."""

    graph: Subgraph
    program: Program
    runtime: Runtime
    values: Values
    length: Tensor | int  # The number of valid rows of the current sequence. Its tensor may have more.

    def __post_init__(self) -> None:
        self._nodes = NodeRenderer(self.graph, self.program, self.runtime.use_int16)

    def render_stages(self, stages: list[Stage]) -> None:
        remaining = iter(stages)
        for stage in remaining:
            if isinstance(stage, Fork):
                branch = list(takewhile(lambda later: not isinstance(later, Merge), remaining))
                merge = stages[stages.index(stage) + len(branch) + 1]
                assert isinstance(merge, Merge)
                self.values[merge.result] = _merge_runs(merge, self._render_runs(stage, branch, merge.source))
            else:
                self.values[stage.result] = self._render_stage(stage)

    def render_node(self, node: Node) -> Tensor:
        """Return `node`, a graph of the values so far, in float32."""
        return self._nodes.render(node, self.values)

    def _render_stage(self, stage: Stage) -> Tensor:
        match stage:
            case Map():
                return self.render_node(stage.output)
            case Frame():
                return self._render_frame(stage)
            case Scan():
                return self._render_scan(stage)
            case TokenLookup():
                return _render_token_lookup(stage, self.values[stage.source])
            case Normalize():
                return self._render_normalization(stage)
            case Merge():
                return _merge_runs(stage, [self.values[stage.source]])
            case Argmax():
                return self.values[stage.source].argmax()
            case Viterbi():
                return self._render_viterbi(stage)
        raise TypeError(f"The TFLite back end cannot render a stage of type {type(stage).__name__}.")

    def _render_runs(self, fork: Fork, branch: list[Stage], output: Node) -> list[Tensor]:
        """Return `output` of the stages `branch`, rendered once for each run of `fork`."""
        outputs = []
        for columns in fork.columns:
            run = replace(self, values=self.values | {fork.result: self.values[fork.source].gather(columns, axis=1)})
            run.render_stages(branch)
            outputs.append(run.values[output])
        return outputs

    def _render_frame(self, frame: Frame) -> Tensor:
        """Return the steps of `frame`, and update `length`. If the network reads them, they fill whole blocks."""
        rows, row_count = self.values[frame.source], self.length
        integers: dict[Node, Integers] = {frame.length: row_count}
        step_count = render_integers(frame.step_count, integers, self.graph)
        self.length = step_count if isinstance(step_count, Tensor) else int(step_count)
        block_size = self.runtime.block_size if frame.result is self.program.network_input else 1
        rows_per_block = frame.size * block_size

        if frame.edge is EdgePolicy.ZEROS:
            if rows.shape[0] != DYNAMIC and rows.shape[0] != row_count:
                is_past_end = self.graph.to_int_tensor(row_count).compare(
                    "LESS_EQUAL", np.arange(rows.shape[0])[:, None]
                )
                rows = is_past_end.select(self.graph.add_zeros(*rows.shape), rows)
        else:
            integers[frame.position] = self._render_positions(frame, rows.shape[0], block_size)
            indices = render_integers(frame.row_index, integers, self.graph)
            assert not isinstance(indices, int)
            if isinstance(indices, Tensor) or not np.array_equal(indices, np.arange(rows.shape[0])):
                rows = rows.gather(indices)
            if rows.shape[0] == DYNAMIC:  # The positions already fill whole blocks.
                return _reshape_to_steps(rows, frame.size, block_size)
        return _reshape_to_steps(_pad_rows(rows, row_count, rows_per_block), frame.size, block_size)

    def _render_positions(self, frame: Frame, max_row_count: int, block_size: int) -> Integers:
        """Return the position of each row of the frame's result, whose step count is `length`."""
        if isinstance(self.length, int):
            return np.arange(self.length * frame.size)
        if max_row_count != DYNAMIC:
            return np.arange(round_up(max_row_count, frame.size))
        position_count = divide_rounding_up(self.length, block_size) * (block_size * frame.size)
        return self.graph.add_operator("RANGE", [0, position_count.reshape(), 1], [DYNAMIC])

    def _render_normalization(self, stage: Normalize) -> Tensor:
        """Return the normalised rows, all of which must be valid, and record the origin and the scale."""
        rows = self.values[stage.source]
        row_count = rows.shape[0]

        def compute_masked_mean(values: Tensor) -> Tensor:
            return values.reduce("SUM", axis=0) * (stage.mask / row_count)

        origin = rows.gather(np.array([row_count - 1])) * stage.mask
        deviations = rows - origin
        if stage.centered:
            mean = compute_masked_mean(deviations)
            deviations, origin = deviations - mean, origin + mean
        self.values[stage.origin] = origin
        if stage.scale is None:
            return deviations
        scale = compute_masked_mean(deviations.apply_unary("ABS")).apply_binary("MAXIMUM", stage.min_scales)
        self.values[stage.scale] = scale
        return deviations.apply_binary("DIV", scale)

    def _render_scan(self, scan: Scan) -> Tensor:
        states = scan.all_states
        sources = self._find_scan_sources(scan)

        def build_step(graph: Subgraph, rows: list[Tensor], previous: list[Tensor]) -> LoopValues:
            nodes = NodeRenderer(graph, self.program, self.runtime.use_int16)
            values = dict(zip([*sources, *states], [*rows, *previous], strict=True))
            updated = [nodes.render(next_state, values) for next_state in states.values()]
            if self._masks_padding:
                is_token = _is_token(values[self.program.network_input])
                updated = [is_token.select(new, old) for new, old in zip(updated, previous, strict=True)]
            return LoopValues(updated, None if scan.pooling else nodes.render(scan.output, values))

        initial_values = compute_initial_states(self.program, scan)
        initial_states = [
            self.graph.add_constant(initial_values.get(state, np.zeros(state.width))[None].astype(np.float32))
            for state in states
        ]
        sequences = [self._get_sequence(source) for source in sources]
        step_count = self.graph.to_int_tensor(self.length)
        final_states, outputs = build_scan(build_step, sequences, initial_states, step_count, scan.reverse)
        if scan.pooling:
            return self._nodes.render(scan.pooling.output, dict(zip(states, final_states, strict=True)))
        assert outputs is not None
        return outputs

    def _find_scan_sources(self, scan: Scan) -> list[Node]:
        """Return the sequences that the loop reads: at least one, since its outputs have the same layout."""
        network_input, nodes = self.program.network_input, set(scan.nodes)
        sources = [stage.result for stage in self.program.scans if stage.result in nodes]
        if network_input in nodes or self._masks_padding or not sources:
            sources.insert(0, network_input)
        return sources

    def _get_sequence(self, node: Node) -> Tensor:
        """Return the value of `node` in the layout that loops read, converting it on first use."""
        rows, block_size = self.values[node], self.runtime.block_size
        if block_size > 1 and len(rows.shape) == 2:
            self.values[node] = _reshape_to_steps(_pad_rows(rows, self.length, block_size), 1, block_size)
        return self.values[node]

    @property
    def _masks_padding(self) -> bool:
        return self.runtime.masks_padding and self.program.find_stage(TokenLookup) is not None

    def _render_viterbi(self, stage: Viterbi) -> Tensor:
        """Return the label index at each step, in the layout of a sequence of width 1."""
        transitions = stage.transitions
        boundary = len(transitions) - 1  # The index that represents the start or the end of the sequence.
        indices = np.arange(boundary + 1, dtype=np.float32)[None]

        def build_forward_step(graph: Subgraph, rows: list[Tensor], states: list[Tensor]) -> LoopValues:
            (previous_scores,) = states
            candidates = previous_scores + transitions.T
            emissions = graph.concatenate([rows[0], graph.add_constant(np.full((1, 1), FORBIDDEN, np.float32))])
            scores = candidates.reduce("REDUCE_MAX").reshape(*indices.shape) + emissions
            scores -= scores.reduce("REDUCE_MAX")  # Preserves their precision over long sequences.
            backpointers = candidates.argmax().cast(np.float32).reshape(*indices.shape)
            if self._masks_padding:
                is_token = _is_token(rows[1])
                scores = is_token.select(scores, previous_scores)
                backpointers = is_token.select(backpointers, graph.add_constant(indices))
            return LoopValues([scores], backpointers)

        def build_backward_step(graph: Subgraph, rows: list[Tensor], states: list[Tensor]) -> LoopValues:
            (backpointers,), (label,) = rows, states
            return LoopValues([backpointers.gather(label.cast(np.int32).reshape(1), axis=1)], label)

        sources = [stage.source, self.program.network_input] if self._masks_padding else [stage.source]
        sequences = [self._get_sequence(source) for source in sources]
        step_count = self.graph.to_int_tensor(self.length)
        initial_scores = self.graph.add_constant(np.where(indices == boundary, 0, FORBIDDEN).astype(np.float32))
        (scores,), backpointers = build_scan(build_forward_step, sequences, [initial_scores], step_count, reverse=False)
        assert backpointers is not None
        final_scores = (scores + transitions[:, boundary]).slice_columns(0, boundary)
        last_label = final_scores.argmax().cast(np.float32).reshape(1, 1)
        _, labels = build_scan(build_backward_step, [backpointers], [last_label], step_count, reverse=True)
        assert labels is not None
        return labels.apply_binary("MINIMUM", boundary - 1).cast(np.int32)  # Leading padding traces to `boundary`.


def _render_token_lookup(stage: TokenLookup, ids: Tensor) -> Tensor:
    """Return the table indices for `ids` of [steps, 1]. They are float32, since Micro cannot gather int32 rows."""
    if stage.affix_ids is None:
        return ids.cast(np.float32)
    graph, word_count = ids.graph, len(stage.affix_ids)
    words, shapes = _divide_with_remainder(ids, SHAPE_COUNT)
    is_unknown = words.compare("GREATER_EQUAL", word_count)
    clamped_words = words.apply_binary("MINIMUM", word_count - 1)
    word_indices = is_unknown.cast(np.float32) * (UNKNOWN_ID - word_count + 1) + clamped_words.cast(np.float32)

    affix_table = np.stack(np.divmod(stage.affix_ids, stage.prefix_count), axis=1).astype(np.float32)
    known_affixes = graph.add_constant(affix_table).gather(clamped_words.reshape(ids.shape[0]))
    suffixes, prefixes = _divide_with_remainder(words - word_count, stage.prefix_count)
    unknown_affixes = graph.concatenate([suffixes.cast(np.float32), prefixes.cast(np.float32)])
    affix_indices = is_unknown.select(unknown_affixes, known_affixes)
    return graph.concatenate([word_indices, shapes.cast(np.float32), affix_indices])


def _merge_runs(stage: Merge, runs: list[Tensor]) -> Tensor:
    return runs[0].graph.concatenate(runs).reshape(stage.result.width, stage.horizon).transpose()


def _divide_with_remainder(dividends: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    quotients = dividends.apply_binary("DIV", divisor)
    return quotients, dividends + quotients * -divisor


def _is_token(table_indices: Tensor) -> Tensor:
    """Return whether a row of a `TokenLookup` is other than padding."""
    return table_indices.slice_columns(0, 1).compare("NOT_EQUAL", 0)


def _pad_rows(rows: Tensor, row_count: Tensor | int, multiple: int) -> Tensor:
    """Return `rows`, padded with zeros to a multiple of `multiple` rows. A dynamic shape must have `row_count` rows."""
    graph = rows.graph
    if rows.shape[0] == DYNAMIC:
        assert isinstance(row_count, Tensor)
        padding_count = divide_rounding_up(row_count, multiple) * multiple - row_count
        return graph.add_operator("PAD", [rows, (padding_count * [0, 1, 0, 0]).reshape(2, 2)], rows.shape)
    if missing_count := -rows.shape[0] % multiple:
        return graph.concatenate([rows, graph.add_zeros(missing_count, rows.shape[1])], axis=0)
    return rows


def _reshape_to_steps(rows: Tensor, rows_per_step: int, block_size: int) -> Tensor:
    """Return `rows` as [steps, width], or as [blocks, `block_size`, width] if `block_size` is above 1."""
    if rows_per_step == block_size == 1:
        return rows
    row_count, row_width = rows.shape
    width = rows_per_step * row_width
    count = DYNAMIC if row_count == DYNAMIC else row_count // (rows_per_step * block_size)
    return rows.reshape(count, width) if block_size == 1 else rows.reshape(count, block_size, width)
