"""The interface for program passes, targets and importers. It is stable within a minor version."""

from graphlax import linear_maps
from graphlax.codegen.emitter import MAX_CHECKED_SCAN_LENGTH, lower_scan
from graphlax.codegen.error_reporting import CallState
from graphlax.compat.workarounds.cpu_lowerings import (
    MIN_LIBRARY_MATMUL_DIMENSION,
    MIN_LIBRARY_REDUCTION_SIZE,
)
from graphlax.compat.workarounds.small_call import emit_small_call
from graphlax.dimensions.bindings import SizeBindings
from graphlax.errors import suggest_name
from graphlax.hookspecs import hookimpl
from graphlax.importers.arguments import put_on_device
from graphlax.importers.graph_def.schemas import get_message_class
from graphlax.importers.graph_def.serialized_tensors import parse_tensor, serialize_tensor
from graphlax.importers.imported_model import ImportedModel
from graphlax.importers.interface import FileMetadata, Importer
from graphlax.importers.meta_graph_importer import MetaGraphImporter
from graphlax.ir import primitives
from graphlax.ir.affine import is_subinterval
from graphlax.ir.builder import Builder, ValueMap
from graphlax.ir.constant_folding import RULES as FOLDING_RULES
from graphlax.ir.contractions import count_multiplications, get_matmul_dimensions
from graphlax.ir.dead_code import eliminate_dead_code
from graphlax.ir.dynamic_slices import read_slice, write_slice
from graphlax.ir.from_jaxpr import convert_jaxpr
from graphlax.ir.numpy_windows import make_scatter_rule
from graphlax.ir.ops import (
    STEP_DTYPE,
    Apply,
    Block,
    Carry,
    Check,
    Cond,
    Effect,
    Failure,
    Instruction,
    Loop,
    Op,
    Program,
    Region,
    Remark,
    Remarks,
    ScanOperand,
    find_free_vars,
)
from graphlax.ir.printer import format_program
from graphlax.ir.sizes import list_dimensions
from graphlax.ir.traversal import (
    count_scan_operands,
    find_dependents,
    find_required_ops,
    has_checks,
    has_effects,
    has_loops,
    is_pure,
    map_blocks,
    map_ops,
    may_not_terminate,
    walk_ops,
)
from graphlax.ir.values import (
    Shape,
    UninitializedBuffer,
    Var,
    collapse_broadcast,
    is_static,
    make_constant,
    make_filled_constant,
    to_python_int,
)
from graphlax.ir.verifier import VerificationError, verify_program
from graphlax.model import TensorInfo, TensorSpec
from graphlax.passes import scan_conversion
from graphlax.passes.config import CallMode, CompileConfig
from graphlax.passes.loop_analysis import (
    Accumulator,
    count_uses,
    emit_weight_matmul,
    estimate_trip_count,
    find_accumulators,
    find_invariant_matmuls,
    find_weight_matmuls,
    get_contracted_axes,
    get_weight_axis,
    skip_views,
)
from graphlax.passes.loop_rewriter import (
    make_alias,
    make_loop_pass,
    replace_ops,
    rewrite_loops,
    simplify_program,
)
from graphlax.passes.manager import emit_program, optimize_program
from graphlax.passes.pipeline import get_pass_names
from graphlax.passes.program_pass import ProgramPass
from graphlax.passes.target import CompileFunction, Executable, Interpreter, JitFunction, Target
from graphlax.passes.weight_precomputation import find_precomputable_ops
from graphlax.thread_pool import count_available_cores, map_items_in_parallel

__all__ = [
    "FOLDING_RULES",
    "MAX_CHECKED_SCAN_LENGTH",
    "MIN_LIBRARY_MATMUL_DIMENSION",
    "MIN_LIBRARY_REDUCTION_SIZE",
    "STEP_DTYPE",
    "Accumulator",
    "Apply",
    "Block",
    "Builder",
    "CallMode",
    "CallState",
    "Carry",
    "Check",
    "CompileConfig",
    "CompileFunction",
    "Cond",
    "Effect",
    "Executable",
    "Failure",
    "FileMetadata",
    "ImportedModel",
    "Importer",
    "Instruction",
    "Interpreter",
    "JitFunction",
    "Loop",
    "MetaGraphImporter",
    "Op",
    "Program",
    "ProgramPass",
    "Region",
    "Remark",
    "Remarks",
    "ScanOperand",
    "Shape",
    "SizeBindings",
    "Target",
    "TensorInfo",
    "TensorSpec",
    "UninitializedBuffer",
    "ValueMap",
    "Var",
    "VerificationError",
    "collapse_broadcast",
    "convert_jaxpr",
    "count_available_cores",
    "count_multiplications",
    "count_scan_operands",
    "count_uses",
    "eliminate_dead_code",
    "emit_program",
    "emit_small_call",
    "emit_weight_matmul",
    "estimate_trip_count",
    "find_accumulators",
    "find_dependents",
    "find_free_vars",
    "find_invariant_matmuls",
    "find_precomputable_ops",
    "find_required_ops",
    "find_weight_matmuls",
    "format_program",
    "get_contracted_axes",
    "get_matmul_dimensions",
    "get_message_class",
    "get_pass_names",
    "get_weight_axis",
    "has_checks",
    "has_effects",
    "has_loops",
    "hookimpl",
    "is_pure",
    "is_static",
    "is_subinterval",
    "linear_maps",
    "list_dimensions",
    "lower_scan",
    "make_alias",
    "make_constant",
    "make_filled_constant",
    "make_loop_pass",
    "make_scatter_rule",
    "map_blocks",
    "map_items_in_parallel",
    "map_ops",
    "may_not_terminate",
    "optimize_program",
    "parse_tensor",
    "primitives",
    "put_on_device",
    "read_slice",
    "replace_ops",
    "rewrite_loops",
    "scan_conversion",
    "serialize_tensor",
    "simplify_program",
    "skip_views",
    "suggest_name",
    "to_python_int",
    "verify_program",
    "walk_ops",
    "write_slice",
]
