"""Selects the CPU implementation among functions with the same `api_implements` attribute.

TensorFlow runs the implementation for its device, and their results may differ: TensorFlow
Probability's samplers return different numbers on a CPU than on other devices.
"""

from collections.abc import Hashable, Mapping

from graphlax.importers.graph_def.schemas import Proto

# These mark a forward/backward pair. Only the paired function can read the other's residuals.
_PAIRING_ATTRIBUTES = ("forward_function_name", "backward_function_name")


def find_cpu_implementations(functions: Mapping[str, Proto]) -> dict[str, str]:
    """Map each function that TensorFlow would replace on a CPU to the name of its replacement."""
    interfaces = {
        name: _make_interface_key(function)
        for name, function in functions.items()
        if "api_implements" in function.attr
        and not any(key in function.attr for key in _PAIRING_ATTRIBUTES)
    }
    preferred = {x: name for name, x in interfaces.items() if _is_cpu_preferred(functions[name])}
    return {
        name: preferred[interface]
        for name, interface in interfaces.items()
        if interface in preferred and not _is_cpu_preferred(functions[name])
    }


def _make_interface_key(function: Proto) -> Hashable:
    argument_lists = function.signature.input_arg, function.signature.output_arg
    return function.attr["api_implements"].s, *(
        tuple(x.type for x in arg_defs) for arg_defs in argument_lists
    )


def _is_cpu_preferred(function: Proto) -> bool:
    key = "api_preferred_device"
    return key in function.attr and function.attr[key].s == b"CPU"
