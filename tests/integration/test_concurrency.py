"""Threads and child processes get correct results or an immediate error, within the process's CPU quota."""

import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rnnbuild
from rnnbuild import RnnbuildError
from rnnbuild.kernels.runtime.cores import count_usable_cores
from rnnbuild.utils import cgroups
from tests.support import synthetic_data
from tests.support.processes import get_preloaded_context
from tests.support.projects import FIXTURES, LOG, write_project

MODELS = ["run", "run/export/saved_model", "run/export/model.tflite"]
TIMEOUT_SECONDS = 200


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    rnnbuild.fit(write_project(directory), directory / "run", quiet=True).export(saved_model=True, tflite=True)
    return directory


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_is_pickled_by_path_with_its_reading_options(project, name, monkeypatch):
    data_file = Path(synthetic_data.write_file("wide.csv", LOG.encode("utf-16"))).absolute()
    monkeypatch.chdir(project)
    model = rnnbuild.load(name, settings=["data.encoding=utf-16"])
    expected, pickled = model.predict(data_file), pickle.dumps(model)
    assert pickle.loads(pickled).path == model.path and len(pickled) < 10_000
    monkeypatch.chdir(data_file.parent)
    assert pickle.loads(pickled).predict(data_file) == expected


def test_an_export_that_was_replaced_after_pickling_is_an_error(project):
    pickled = pickle.dumps(rnnbuild.load(shutil.copy(project / MODELS[2], "model.tflite")))
    shutil.copy(FIXTURES / "format_1/regression.tflite", "model.tflite")
    with pytest.raises(RnnbuildError, match="other weights"):
        pickle.loads(pickled).predict([np.zeros((3, 3))])


def test_a_forkserver_worker_returns_and_accepts_runs(project):
    data_file = project / "log.csv"
    with ProcessPoolExecutor(1, get_preloaded_context()) as pool:
        run = pool.submit(rnnbuild.fit, project / "spec.yaml", Path("run").absolute(), quiet=True).result()
        expected = rnnbuild.load(project / "run").predict(data_file)
        assert run.predict(data_file) == pool.submit(run.predict, data_file).result() == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_after_use_fails_immediately_and_names_the_start_methods(project):
    models = [rnnbuild.load(project / name) for name in MODELS]
    calls = [
        lambda: rnnbuild.fit(project / "spec.yaml"),
        lambda: rnnbuild.tune(project / "spec.yaml"),
        lambda: rnnbuild.load(project / "run"),
        lambda: models[0].export("export"),
        *(model.evaluate for model in models),
        *(lambda model=model: model.predict(project / "log.csv") for model in models),
    ]

    def check_calls():
        for call in calls:
            with pytest.raises(RnnbuildError, match="`spawn` or `forkserver`"):
                call()

    child = multiprocessing.get_context("fork").Process(target=check_calls)
    child.start()
    child.join(TIMEOUT_SECONDS)
    child.kill()
    assert child.exitcode == 0 and models[0].evaluate()["examples"] == 4


@pytest.mark.parametrize("name", MODELS[:2])
def test_threads_predict_with_one_model_from_its_first_call(project, name):
    rng = np.random.default_rng(0)
    batches = [[rng.normal(5, 3, (length, 1)) for length in rng.integers(1, 9, 1 + n % 3)] for n in range(90)]
    expected = [*map(rnnbuild.load(project / name).predict, batches)]
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(rnnbuild.load(project / name).predict, batches)] == expected


def test_threads_that_fit_concurrently_get_the_weights_of_separate_fits():
    spec = synthetic_data.make_spec("gru", Path(), epochs=2)

    def fit_weights(seed):
        return rnnbuild.fit(spec, settings=[f"train.seed={seed}"], quiet=True).model.get_weights()

    expected = {seed: fit_weights(seed) for seed in (1, 2)}
    with ThreadPoolExecutor(3) as pool:
        for seed, weights in zip((1, 2, 1), pool.map(fit_weights, (1, 2, 1)), strict=True):
            for actual, expected_weight in zip(weights, expected[seed], strict=True):
                np.testing.assert_allclose(actual, expected_weight, atol=1e-5, equal_nan=False)
    assert len(list(Path("runs").glob("*/run.json"))) == 5


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "100000", "cpu/job/cpu.cfs_period_us": "50000"}, 2),
    ],
)
def test_the_core_count_respects_cgroup_quotas(membership, limits, expected, monkeypatch):
    for name, content in limits.items():
        synthetic_data.write_file(f"cgroup/{name}", f"{content}\n")
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", Path("cgroup"))
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", Path(synthetic_data.write_file("membership", f"{membership}\n")))
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    assert count_usable_cores.__wrapped__() == expected
