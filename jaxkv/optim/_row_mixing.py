"""Finding, in a traced program, an operation that lets one row of a table affect another."""

from collections.abc import Collection

from jax.extend import core

# What is not listed counts as mixing rows: a refusal is better than a wrong number.
_ELEMENTWISE = (
    "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj "
    "convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag "
    "integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow pvary "
    "real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic "
    "shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor "
    "bitcast_convert_type"
)
# These keep rows apart whenever the rows stay the first axis.
_WITHIN_ROWS = (
    "argmax argmin broadcast_in_dim concatenate reduce_and reduce_max reduce_min reduce_or "
    "reduce_prod reduce_sum reshape slice split squeeze transpose"
)
_KEEP_ROWS_APART = frozenset(f"{_ELEMENTWISE} {_WITHIN_ROWS}".split())
_CALLS = ("jit", "closed_call", "cond", "custom_jvp_call", "custom_vjp_call", "remat2")


def find_row_mixing(jaxpr: core.Jaxpr, row_counts: Collection[int]) -> str | None:
    """Names the first such operation. Any axis whose size is in `row_counts` runs over rows."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _CALLS:
            for body in core.jaxprs_in_params(equation.params):
                if found := find_row_mixing(body, row_counts):
                    return found
            continue
        inputs, outputs = (
            [getattr(atom.aval, "shape", ()) for atom in atoms]
            for atoms in (equation.invars, equation.outvars)
        )
        rows = {size for shape in inputs for size in shape if size in row_counts}
        if name == "iota" and outputs[0][equation.params["dimension"]] in row_counts:
            return name  # Row numbers would become positions in the batch.
        if rows and not (
            name in _KEEP_ROWS_APART and all(set(shape[:1]) == rows for shape in outputs)
        ):
            return name
    return None
