"""SciPy's sparse products and solvers."""

import scipy
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg

from serve import serve

counted = []


def spmm(row_ptr, col_idx, values, x, cols, transpose=False):
    a = csr_array((values, col_idx, row_ptr), shape=(len(row_ptr) - 1, cols))
    a = a.T if transpose else a
    return lambda: a @ x


def solve(row_ptr, col_idx, values, b, tolerance, jacobi):
    a = csr_array((values, col_idx, row_ptr), shape=(len(b), len(b)))
    inverse = 1 / a.diagonal()
    preconditioner = LinearOperator(a.shape, lambda r: r * inverse, dtype=b.dtype) if jacobi else None

    def call():
        counted.clear()
        return cg(a, b, rtol=tolerance, M=preconditioner, callback=lambda _: counted.append(None))[0]

    return call


serve(scipy.__version__, {"spmm": spmm, "cg": solve, "iterations": lambda: len(counted)})
