"""Cases that call one converted function several times, to test loops and state."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.testing.cases import Case
from graphlax.testing.compare import assert_same
from graphlax.testing.modes import run_tensorflow

v1 = tf.compat.v1


class Calls(Case):
    """Each of `calls`, in order, must return TensorFlow's result, or raise if TensorFlow raises.

    Variables persist between calls. A single call must succeed: to test one that fails, use `Case`
    with `raises`.
    """

    def __init__(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], tolerance: float = 0.0
    ) -> None:
        super().__init__(function, *calls[0], tolerance=tolerance)
        self.calls = [list(map(np.asarray, call)) for call in calls]

    def check(self) -> None:
        if self.is_padded:
            self.check_with_padding()
        self._check_calls()

    def _check_padded_call(self) -> None:
        self._check_calls()

    def _check_calls(self) -> None:
        traced = tf.function(self.function)
        converted = graphlax.convert(traced).trace(*self.args)
        self._compare_calls(converted, lambda call: run_tensorflow(traced, call))

    def _compare_calls(
        self, converted: graphlax.Function, run_reference: Callable[[Any], Any]
    ) -> None:
        for call_index, call in enumerate(self.calls):
            try:
                expected = run_reference(call)
            # TensorFlow fails to decode its own message if that quotes a binary input.
            except (tf.errors.OpError, UnicodeDecodeError):
                if len(self.calls) == 1:
                    raise
                with pytest.raises(graphlax.InvalidArgumentError):
                    converted(*call)
            else:
                actual = converted(*call)
                assert_same(actual, expected, tolerance=self.tolerance, label=f"call {call_index}")


class GraphCalls(Calls):
    """`Calls` that compare a TF1 graph (Switch, Merge, TensorArrayV3) in a session with `load`.

    An old `producer` version lets the function use ops that TensorFlow has since removed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        calls: Sequence[Sequence[Any]],
        producer: int | None = None,
    ) -> None:
        super().__init__(function, calls)
        self.producer = producer

    def build_graph(self) -> tuple[Any, list[Any], list[Any]]:
        """Return the graph, its placeholders and its outputs."""
        with tf1_graph() as graph:
            if self.producer is not None:
                tf.import_graph_def(v1.GraphDef(versions={"producer": self.producer}))
            inputs = [v1.placeholder(x.dtype, [None] * x.ndim) for x in self.args]
            return graph, inputs, tf.nest.flatten(self.function(*inputs))

    def collect_ops(self) -> set[str]:
        return {operation.type for operation in self.build_graph()[0].get_operations()}

    def _check_calls(self) -> None:
        graph, inputs, outputs = self.build_graph()
        config = v1.ConfigProto()
        # Grappler's rewrites turn some dead tensors into live ones.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with v1.Session(graph=graph, config=config) as session:
            self._compare_calls(
                load_session(session, inputs, outputs),
                lambda call: session.run(outputs, dict(zip(inputs, call, strict=True))),
            )


@contextlib.contextmanager
def tf1_graph() -> Iterator[Any]:
    """Yield a new default graph whose loops and branches use Switch and Merge."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


def load_session(
    session: Any, inputs: Sequence[Any], outputs: Sequence[Any], **options: Any
) -> graphlax.Function:
    """Initialise the variables of `session`, save its graph, and return the loaded function."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.meta")
        if v1.global_variables():
            session.run(v1.global_variables_initializer())
            v1.train.Saver().save(session, str(path.with_suffix("")))
        else:
            path = path.with_suffix(".pb")
            path.write_bytes(session.graph_def.SerializeToString())
        inputs, outputs = ([tensor.name for tensor in group] for group in (inputs, outputs))
        return graphlax.load(path, inputs=inputs, outputs=outputs, **options)
