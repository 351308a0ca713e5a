"""Data-parallel training across the processes that `TF_CONFIG` lists."""

import json
import os
from functools import cache

import numpy as np
import tensorflow as tf

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.arrays import Array

EXAMPLE_CONFIG = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Workers:
    """Collective operations for a single process. In a `Cluster`, all workers must call them in the same order."""

    rank = 0
    count = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def get_shard(self, batch_size: int) -> slice:
        """Return this worker's rows of a batch."""
        return slice(batch_size * self.rank // self.count, batch_size * (self.rank + 1) // self.count)

    def all_reduce(self, values: Array) -> Array:
        """Return the sum of `values` over all workers."""
        return values

    def broadcast(self, values: Array) -> Array:
        """Return the chief's `values`."""
        return self.all_reduce(values if self.is_chief else np.zeros_like(values))

    def broadcast_flag(self, flag: bool) -> bool:
        """Return the chief's `flag`."""
        return bool(self.broadcast(np.array([flag], np.int64)).any())

    def require_same_fingerprint(self, fingerprint: str) -> None:
        """Raise RnnbuildError on every worker unless all have the same `fingerprint`."""
        codes = np.frombuffer(fingerprint.encode(), np.uint8).astype(np.int64)
        if self.all_reduce(np.abs(codes - self.broadcast(codes))).any():
            raise RnnbuildError("The workers do not all have the same spec and data.")


class Cluster(Workers):
    def __init__(self) -> None:
        try:
            config = json.loads(os.environ["TF_CONFIG"])
            chief_count = len(config["cluster"].get("chief", ()))
            task_type = config["task"]["type"]
            task_indices = range(len(config["cluster"][task_type]))
            task_index = task_indices[config["task"]["index"]]  # Raises if the cluster has no such task.
            self.rank = {"chief": 0, "worker": chief_count}[task_type] + task_index
            tf.config.set_visible_devices([], "GPU")  # The strategy would copy every gradient to each GPU.
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
        except RuntimeError as error:
            raise RnnbuildError(f"The workers must connect before anything else uses TensorFlow. {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, tf.errors.OpError) as error:
            raise RnnbuildError(f"TF_CONFIG is invalid: {error!r}. A valid example is {EXAMPLE_CONFIG}.") from None
        self.count = chief_count + len(config["cluster"].get("worker", ()))

        def sum_replicas(values: tf.Tensor) -> tf.Tensor:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(values))

        def run_collective(values: tf.Tensor) -> tf.Tensor:
            return strategy.experimental_local_results(strategy.run(sum_replicas, (values,)))[0]

        self._run_collective = tf.function(run_collective, autograph=False)

    def all_reduce(self, values: Array) -> Array:
        try:
            return self._run_collective(tf.constant(values)).numpy()
        except tf.errors.OpError:
            raise RnnbuildError("A worker disconnected. Restart all workers to resume from the checkpoint.") from None


@cache
def join_workers() -> Workers:
    """Return the cluster that `TF_CONFIG` describes once all its workers have connected, or else a single worker."""
    has_cluster = os.environ.get("TF_CONFIG", "").strip() not in ("", "{}")
    return Cluster() if has_cluster else Workers()
