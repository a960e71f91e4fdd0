"""Serves text, JPEG files and ids from a SavedModel, as `serving` does, at two batch sizes."""

import argparse
import itertools

import tensorflow as tf

from benchmarks import serving
from benchmarks.workloads.encoded_inputs import WORKLOADS

REQUEST_COUNT_BY_BATCH_SIZE = {1: 200, 1000: 10}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options of its own."""


def main(options: argparse.Namespace) -> bool:
    tf.get_logger().setLevel("ERROR")
    serving.print_table_header()
    has_failed = False
    names, batches = filter(options.is_selected, WORKLOADS), REQUEST_COUNT_BY_BATCH_SIZE.items()
    for name, (batch_size, request_count) in itertools.product(names, batches):
        tf.keras.utils.set_random_seed(0)
        measurements = serving.measure_workload(WORKLOADS[name](batch_size), request_count)
        has_failed |= not serving.report_measurements(f"{name}, batch {batch_size}", *measurements)
    return has_failed
