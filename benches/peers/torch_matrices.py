"""kiln's sparse operators in PyTorch: MKL on the CPU, and cuSPARSE on a GPU."""

import warnings

import torch

warnings.filterwarnings("ignore", message="Sparse")


def csr(row_ptr, col_idx, values, cols):
    return torch.sparse_csr_tensor(row_ptr, col_idx, values, (len(row_ptr) - 1, cols))


def spmm(row_ptr, col_idx, values, x, cols, transpose=False):
    a = csr(row_ptr, col_idx, values, cols)
    a = a.t() if transpose else a
    out = a @ x
    add = torch.addmv if x.dim() == 1 and not transpose else torch.addmm
    if x.dim() == 1 and transpose:
        x, out = x[:, None], out[:, None]
    return lambda: add(out, a, x, beta=0, out=out)


def sddmm(row_ptr, col_idx, a, b):
    pattern = csr(row_ptr, col_idx, a.new_zeros(len(col_idx)), b.shape[1])
    b = b.T.contiguous().T
    return lambda: torch.sparse.sampled_addmm(pattern, a, b, beta=0, out=pattern).values()


def sparse_triangular_solve(row_ptr, col_idx, values, b, upper):
    a = csr(row_ptr, col_idx, values, len(b))
    return lambda: torch.triangular_solve(b[:, None], a, upper=upper)[0]


TASKS = {task.__name__: task for task in (spmm, sddmm, sparse_triangular_solve)}
