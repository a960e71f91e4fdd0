import functools

import numpy as np
import tensorflow as tf

from graphlax.testing import FLOATS, Case, op, table, uniform

f32, f64 = np.float32, np.float64
EDGE_VALUES = f64([-np.inf, -2.5, -2, -1, 0, 0.5, 1, 2, np.inf, np.nan])
POSITIVE = f32([0.01, 0.4, 0.9, 1.7, 2.1, 3.3, 6, 11])
LOG_SPACED = np.geomspace(1e-8, 600, 150)
BESSEL = [f"Bessel{kind}{order}" for kind in "IJKY" for order in "01"]
BESSEL += [f"Bessel{kind}{order}e" for kind in "IK" for order in "01"]
INTEGRALS = ["Dawsn", "Expint", "FresnelCos", "FresnelSin", "Spence"]


def make_multi_op_case(names, x, **options):
    return Case(lambda x: [getattr(tf.raw_ops, name)(x=x) for name in names], x, **options)


def assert_elements_close(actual, expected, rtol=1e-10, atol=1e-14):
    """Compare each element by relative error, since the values span many orders of magnitude."""
    np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)


HIGH_PRECISION = {"modes": ["direct"], "compare": assert_elements_close}

test_one_argument = table(
    {
        "gamma": make_multi_op_case(["Lgamma", "Digamma"], POSITIVE, dtypes=FLOATS),
        "error-functions": make_multi_op_case(["Erf", "Erfc"], POSITIVE - 1, dtypes=FLOATS),
        "quantiles": make_multi_op_case(["Erfinv", "Ndtri"], uniform(0.01, 0.99, 6), dtypes=FLOATS),
        "integrals": make_multi_op_case(INTEGRALS, POSITIVE),
        "integrals-to-double-precision": make_multi_op_case(
            INTEGRALS, LOG_SPACED[LOG_SPACED < 100], **HIGH_PRECISION
        ),
        "bessel": make_multi_op_case(BESSEL, POSITIVE, dtypes=[np.float16]),
        "bessel-to-double-precision": make_multi_op_case(
            BESSEL, np.concatenate([LOG_SPACED, EDGE_VALUES]), **HIGH_PRECISION
        ),
        "gradients-at-zero": make_multi_op_case(
            ["BesselI0", "BesselI1", "BesselJ0", "BesselJ1", "Dawsn"], f32([0, -3]), modes=["grad"]
        ),
        "gradients-at-poles": make_multi_op_case(
            ["Digamma", "Ndtri"], f32([0, 0.5, 1]), modes=["grad"]
        ),
        "gradient-of-bessel-overflow": make_multi_op_case(
            ["BesselI0"], f32([-100, 100]), modes=["grad"]
        ),
        "edge-values": make_multi_op_case(
            ["Lgamma", "Digamma", "Erf", "Erfc", "Erfinv", "Ndtri", *INTEGRALS],
            EDGE_VALUES,
            **HIGH_PRECISION,
        ),
    }
)

A, X = f32([[0.5], [2], [7]]), f32([0.2, 1.5, 6])
GRID = f64([-1.5, -1, 0, 0.5, 1, 2, 3, np.inf, np.nan])
PARAMETERS = GRID[:, None]
make_grid_case = functools.partial(op, **HIGH_PRECISION)

test_several_arguments = table(
    {
        "igamma": op("Igamma", a=A, x=X),
        "igammac": op("Igammac", a=A, x=X),
        "igamma-grad-a": op("IgammaGradA", a=A, x=X),
        "polygamma": op("Polygamma", a=f32([[0], [1], [3]]), x=X),
        "zeta": op("Zeta", x=A + 1, q=X),
        "betainc": op("Betainc", a=X, b=f32(2.5), x=f32([0.1, 0.5, 0.8])),
        "igamma-edges": make_grid_case("Igamma", a=PARAMETERS, x=GRID),
        "igammac-edges": make_grid_case("Igammac", a=PARAMETERS, x=GRID),
        "igamma-grad-a-edges": make_grid_case("IgammaGradA", a=PARAMETERS, x=GRID),
        "polygamma-edges": make_grid_case("Polygamma", a=PARAMETERS, x=GRID),
        "zeta-edges": make_grid_case("Zeta", x=PARAMETERS, q=GRID),
        "betainc-edges": make_grid_case(
            "Betainc", **dict(zip("abx", np.meshgrid(*[f64([-1, 0, 0.5, 1, 2])] * 3), strict=True))
        ),
    }
)
