"""faer, through the library that `peers/faer` builds beside this Python."""

import ctypes
import sys
from pathlib import Path

import numpy as np

from serve import THREADS, aligned, operands, serve

found = list(Path(sys.prefix, "faer", "release").glob("libkiln_peer_faer.[sd][oy]*"))
if not found:
    sys.exit("faer is not built; run `cargo xtask setup --peers`")
LIBRARY = ctypes.CDLL(str(found[0]))


class Matrices(ctypes.Structure):
    _fields_ = [("start", ctypes.c_void_p), ("shape", ctypes.c_size_t * 3), ("strides", ctypes.c_ssize_t * 3)]


def matmul(**arguments):
    a, b = operands(**arguments)
    out = aligned(np.zeros((*a.shape[:-1], b.shape[-1]), np.float32))
    lists = [array if array.ndim == 3 else array[None] for array in (out, a, b)]
    described = (Matrices * 3)(*((x.ctypes.data, x.shape, tuple(step // 4 for step in x.strides)) for x in lists))
    threads = ctypes.c_size_t(THREADS)

    def call():
        LIBRARY.multiply(described, threads)
        return lists[0]

    return call


serve(
    f"0.24 for this processor, {THREADS} threads",
    {"matmul": matmul, "linear": lambda x, weight, packed=False: matmul(a=x, b=weight.T)},
)
