"""Fine-tunes the speller in two processes under `jax.distributed`, and compares with one."""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from fine_tune import fine_tune_model
from jax.sharding import NamedSharding, PartitionSpec

PROCESS_COUNT = 2
STEP_COUNT = 10


def run_worker(address: str, rank: int) -> Any:
    jax.distributed.initialize(address, PROCESS_COUNT, rank, coordinator_bind_address=address)
    batch_sharding = NamedSharding(
        jax.make_mesh((jax.device_count(),), ("batch",)), PartitionSpec("batch")
    )

    def shard_array(array: Any) -> jax.Array:
        return jax.make_array_from_callback(array.shape, batch_sharding, lambda index: array[index])

    variables = jax.device_get(
        fine_tune_model(STEP_COUNT, lambda batch: jax.tree.map(shard_array, batch))
    )
    jax.distributed.shutdown()
    return variables


def find_free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "{}:{}".format(*server.getsockname())


def main() -> None:
    with ProcessPoolExecutor(PROCESS_COUNT, multiprocessing.get_context("spawn")) as pool:
        results = list(
            pool.map(run_worker, [find_free_address()] * PROCESS_COUNT, range(PROCESS_COUNT))
        )
    expected = fine_tune_model(STEP_COUNT)
    difference = max(
        np.abs(result[name] - expected[name]).max() for result in results for name in expected
    )
    print(f"Maximum difference from a single process, over all variables: {difference:.1e}")


if __name__ == "__main__":
    main()
