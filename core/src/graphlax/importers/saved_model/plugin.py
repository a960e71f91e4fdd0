"""The entry point `tensorflow` of the group `graphlax.importers`."""

from typing import Any

from graphlax.hookspecs import hookimpl


@hookimpl
def graphlax_importers() -> list[Any]:
    # The package imports this module first, and the importer depends on the rest of the package.
    from graphlax.importers.saved_model.importer import TensorFlowImporter

    return [TensorFlowImporter()]
