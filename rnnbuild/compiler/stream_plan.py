"""Which input rows each output of `step` depends on. All back ends follow one plan.

A model that was trained on windows has never seen a longer sequence, so its state must not outlive a window. `step`
keeps several staggered states. Each restarts once in every window, and the oldest produces the output.
"""

from dataclasses import dataclass

from rnnbuild.utils.arrays import ceil_div

MIN_STATE_COUNT = 2


@dataclass(frozen=True)
class StreamPlan:
    window: int | None = None  # In rows. None if the state never restarts.
    patch: int = 1
    state_count: int = 1  # Of staggered states.
    phase_count: int = 1  # Sets of those states: one for each position in a patch, where patches align with the end.
    stores_window: bool = False  # Whether `step` keeps rows instead of states.
    has_step: bool = True  # Whether the C export has each of these two functions.
    has_push: bool = False

    @property
    def period(self) -> int:
        """The number of patches between two restarts of one state."""
        assert self.window
        return ceil_div(self.window, self.patch)

    @property
    def restart_indices(self) -> list[int]:
        """For each state, the index within the period of the patch before which it restarts."""
        return [index * self.period // self.state_count for index in range(self.state_count)]

    def get_context_length(self, row_count: int) -> int:
        """Return the number of latest rows on which a full run equals `step` after `row_count` rows."""
        if self.window is None:
            return row_count
        if self.stores_window:
            return min(row_count, self.window)
        patch_index = (row_count - 1) // self.patch
        age = max((patch_index - restart) % self.period for restart in self.restart_indices)
        if age >= patch_index:
            return row_count
        if self.phase_count > 1:
            return (age + 1) * self.patch
        return row_count - (patch_index - age) * self.patch
