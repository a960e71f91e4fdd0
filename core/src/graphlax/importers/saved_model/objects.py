"""The object graph of a TF2 SavedModel, which names its variables and functions."""

import collections
import functools
from collections.abc import Iterator

from graphlax.errors import ModelFormatError, suggest_name
from graphlax.importers.graph_def.bodies import parse_tensor_name
from graphlax.importers.graph_def.schemas import Proto
from graphlax.importers.saved_model.checkpoint import Checkpoint
from graphlax.importers.saved_model.protos import parse_binary_message
from graphlax.op_defs import CALLS

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
FUNCTION_KINDS = ("function", "bare_concrete_function")


class Objects:
    """The saved objects, indexed by object id. A TF1 model has none."""

    def __init__(self, meta: Proto) -> None:
        self._graph_def = meta.graph_def
        self.nodes = meta.object_graph_def.nodes
        self.traces = meta.object_graph_def.concrete_functions

    def __getitem__(self, object_id: int) -> Proto:
        if not 0 <= object_id < len(self.nodes):
            raise ModelFormatError(f"object id must be in [0, {len(self.nodes)}), got {object_id}")
        return self.nodes[object_id]

    def get_trace(self, name: str) -> Proto:
        if name not in self.traces:
            raise ModelFormatError(
                f"function {name!r} must have an entry in SavedObjectGraph.concrete_functions"
            )
        return self.traces[name]

    def list_functions(self) -> Iterator[tuple[str, Proto]]:
        """Yield each function with its shortest path, such as "encoder.__call__"."""
        pending, seen = collections.deque([("", 0)] if self.nodes else []), {0}
        while pending:
            path, object_id = pending.popleft()
            if self[object_id].WhichOneof("kind") in FUNCTION_KINDS:
                yield path, self[object_id]
                continue
            for child in self[object_id].children:
                if child.node_id not in seen:
                    seen.add(child.node_id)
                    pending.append((f"{path}.{child.local_name}".lstrip("."), child.node_id))

    def find_function(self, path: str) -> Proto:
        """Return the function at `path`, or the `__call__` of the object at `path`."""
        found = self.nodes[0] if self.nodes else None
        for name in path.split("."):
            found = self._find_child(found, name)
        # A name may contain a dot if it is the key of a dict.
        found = (
            self._find_child(found, "__call__") or found or dict(self.list_functions()).get(path)
        )
        if found is None or found.WhichOneof("kind") not in FUNCTION_KINDS:
            names = [name for name, _ in self.list_functions()]
            raise ModelFormatError(
                f"`function` must be one of the saved functions {names[:20]}, got "
                f"{path!r}{suggest_name(path, names)}"
            )
        return found

    def _find_child(self, parent: Proto | None, name: str) -> Proto | None:
        children = parent.children if parent else []
        return next((self[child.node_id] for child in children if child.local_name == name), None)

    def get_method_trace(self, parent: Proto, method: str) -> str | None:
        """Return the name of the first trace of the function `method` of the object `parent`."""
        if (saved := self._find_child(parent, method)) is None:
            return None
        bare_name = saved.bare_concrete_function.concrete_function_name
        return next(iter(saved.function.concrete_functions), bare_name) or None

    def get_signature_trace(self, key: str) -> str | None:
        signatures = self._find_child(self[0], "signatures") if self.nodes else None
        return self.get_method_trace(signatures, key)

    def list_initializers(self) -> list[str]:
        """Return the traces that initialize resources, in the order that TensorFlow calls them."""
        resources = (saved for saved in self.nodes if saved.HasField("resource"))
        return [name for x in resources if (name := self.get_method_trace(x, "_initialize"))]

    @functools.cached_property
    def object_ids_by_node(self) -> dict[str, int]:
        """The object id of each top-level node that a signature's call passes as a bound input."""
        object_ids: dict[str, int] = {}
        for node in self._graph_def.node if self.nodes else ():
            is_call = node.op in CALLS and "f" in node.attr
            if is_call and (function := node.attr["f"].func.name) in self.traces:
                bound = self.traces[function].bound_inputs
                inputs = [parse_tensor_name(name).node for name in node.input if name[:1] != "^"]
                object_ids.update(zip(reversed(inputs), reversed(bound), strict=False))
        return object_ids

    def find_checkpoint_keys(self, checkpoint: Checkpoint) -> dict[int, dict[str, str]]:
        """Return the key in `checkpoint` of each saved attribute, by object id and by name."""
        if OBJECT_GRAPH_KEY not in checkpoint:
            return {}
        stored = parse_binary_message(
            checkpoint.read_string(OBJECT_GRAPH_KEY), "TrackableObjectGraph"
        ).nodes
        return {
            object_id: {x.name: x.checkpoint_key for x in stored[stored_id].attributes}
            for object_id, stored_id in self._match_checkpoint_objects(stored).items()
        }

    def _match_checkpoint_objects(self, stored: Proto) -> dict[int, int]:
        """Map each object id to the id of the object in `stored` at the same attribute path."""
        stored_ids: dict[int, int] = {}
        pending = [(0, 0)]
        while pending:
            object_id, stored_id = pending.pop()
            if object_id not in stored_ids and 0 <= stored_id < len(stored):
                stored_ids[object_id] = stored_id
                ids_by_name = {
                    child.local_name: child.node_id for child in stored[stored_id].children
                }
                pending += [
                    (c.node_id, ids_by_name.get(c.local_name, -1)) for c in self[object_id].children
                ]
        # An optimizer's slot has no path. Its slot name and its variable identify it.
        for object_id, stored_id in list(stored_ids.items()):
            slots = {
                (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
                for slot in stored[stored_id].slot_variables
            }
            for slot in self[object_id].slot_variables:
                slot_id = slots.get(
                    (stored_ids.get(slot.original_variable_node_id), slot.slot_name), -1
                )
                if 0 <= slot_id < len(stored):
                    stored_ids[slot.slot_variable_node_id] = slot_id
        return stored_ids
