"""The next values of a series."""

import numpy as np

from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.model.heads.base import Predictions
from rnnbuild.model.heads.regress import RegressionHead


class ForecastHead(RegressionHead):
    baseline_name = "last value"

    def predict_baseline(self, training: Examples, examples: Examples) -> Predictions:
        assert isinstance(examples.targets, Ragged)
        feature_names = [feature.name for feature in self.encoding.features]
        target_columns = [feature_names.index(target.name) for target in self.encoding.targets]
        last_rows = examples.inputs.values[examples.inputs.starts + examples.inputs.lengths - 1]
        shape = (len(examples), examples.targets.lengths[0], len(target_columns))
        return np.broadcast_to(last_rows[:, None, target_columns], shape)


create_head = ForecastHead
