"""Sets of primitive names, to compare with `Op.name`."""


def parse_names(text: str) -> frozenset[str]:
    """Return the set of the whitespace-separated names in `text`."""
    return frozenset(text.split())


# graphlax's own primitives, which the emitter binds.
# A zero that XLA cannot constant-fold.
OPAQUE_ZERO = "opaque_zero"
# Another primitive, wrapped in workarounds for XLA. `convert_jaxpr` unwraps it.
GUARDED = "guarded"
# Under `vmap`, whether a batch element would run the enclosing block if it were not batched.
IS_ACTIVE = "is_active"
# A gather that also returns its operand, so that an in-place write can depend on it.
ORDERED_READ = "ordered_read"

# Cheap elementwise primitives.
ARITHMETIC = parse_names("""
    add sub mul div rem neg abs sign max min clamp floor ceil round square one_minus_square
    integer_pow is_finite eq ne lt le gt ge and or xor not select_n convert_element_type
    shift_left shift_right_logical shift_right_arithmetic stop_gradient
""")
# Elementwise primitives that take many machine instructions for each element.
TRANSCENDENTAL = parse_names("""
    exp exp2 expm1 log log1p logistic tanh pow sqrt rsqrt cbrt sin cos tan atan2 erf erfc erf_inv
""")
ELEMENTWISE = ARITHMETIC | TRANSCENDENTAL
# Elementwise primitives that `ELEMENTWISE` omits, because passes have no cost estimate for them.
OTHER_ELEMENTWISE = parse_names("""
    real imag conj complex bitcast_convert_type reduce_precision nextafter population_count clz
    asin acos atan sinh cosh asinh acosh atanh lgamma digamma
""")

# XLA materializes none of these: their users read the operand instead.
VIEWS = parse_names("reshape broadcast_in_dim copy")
# Primitives that place elements at static positions, and do no arithmetic on them.
DATA_MOVEMENT = VIEWS | parse_names("transpose rev slice concatenate pad tile iota")
# A read and a write at run-time start indices.
DYNAMIC_SLICES = parse_names("dynamic_slice dynamic_update_slice")
# Primitives that remove the axes in their parameter "axes".
REDUCTIONS = parse_names(
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or argmax argmin"
)
# The primitives that `count_multiplications` accepts.
CONTRACTIONS = parse_names("dot_general conv_general_dilated")
