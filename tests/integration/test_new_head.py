"""A head that consists only of its options and one module trains, predicts and exports."""

import json
import shutil
from pathlib import Path

import rnnbuild
from tests.support import synthetic_data
from tests.support.assertions import run_in_subprocess

OPTIONS = '''
class OrdinalOptions(PooledOptions):
    """An ordered label for each sequence."""

    formats = ("table",)

    type: Literal["ordinal"]

    def get_task(self, multi_label):
        fields = OutputAxis.SEQUENCE, TargetType.LABEL, Activation.SOFTMAX, SplitPolicy.STRATIFIED
        return Task(*fields, primary_metric="rank_error", higher_is_better=False, pool=self.pool)


AnyHeadOptions = OrdinalOptions | '''
MODULE = """
import numpy as np

from rnnbuild.model.heads.base import Head


class OrdinalHead(Head):
    baseline_name = "lowest rank"

    def compute_metrics(self, predictions, examples):
        return {"rank_error": float(np.abs(predictions.argmax(axis=1) - examples.targets).mean())}

    def predict_baseline(self, training, examples):
        return np.zeros((len(examples), len(self.encoding.labels)))

    def build_records(self, predictions, examples):
        return ({"rank": int(row.argmax())} for row in predictions)


create_head = OrdinalHead
"""
SCRIPT = """
import json, os, sys
sys.path.insert(0, os.path.abspath("extended"))
import rnnbuild
spec = json.loads(sys.argv[1])
run = rnnbuild.fit(spec, "run", quiet=True)
files = run.export("export", tflite=True, c=True, quantize=True, tolerance=0.2)["files"]
print(json.dumps([run.evaluate()["metrics"], rnnbuild.load("run").predict(spec["data"]["train"])[0], files]))
"""


def test_new_head_needs_no_other_change(tmp_path):
    package = Path(shutil.copytree(Path(rnnbuild.__file__).parent, "extended/rnnbuild"))
    options_file = package / "spec/heads.py"
    options_file.write_text(options_file.read_text("utf-8").replace("AnyHeadOptions = ", OPTIONS), "utf-8")
    synthetic_data.write_file(package / "model/heads/ordinal.py", MODULE)
    data = synthetic_data.write_log(tmp_path) | {"features": ["a", "b"], "target": "hot", "window": 4}
    spec = {"data": data, "model": {"head": "ordinal", "units": 8}, "train": {"epochs": 20}}

    metrics, prediction, files = json.loads(run_in_subprocess(SCRIPT, json.dumps(spec), without=()))

    assert list(metrics) == ["rank_error"] and metrics["rank_error"] < 0.3
    assert prediction["rank"] in (0, 1)
    assert files["tflite"]["verified"] and files["c"]["verified"]
    assert "rank_error" in Path("run/report.html").read_text("utf-8")
