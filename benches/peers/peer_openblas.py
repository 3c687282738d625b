"""OpenBLAS, through numpy."""

import sys

import numpy as np
from threadpoolctl import threadpool_info

from serve import aligned, operands, serve


def matmul(**arguments):
    a, b = operands(**arguments)
    out = aligned(a @ b)
    return lambda: np.matmul(a, b, out=out)


def linear(x, weight, packed=False):
    return matmul(a=x, b=weight.T)


found = [library for library in threadpool_info() if library["internal_api"] == "openblas"]
if not found:
    sys.exit("this numpy does not use OpenBLAS; install the one from PyPI")
serve(
    "{version} for {architecture}, {num_threads} threads".format(**found[0]),
    {"matmul": matmul, "linear": linear},
)
