"""Load the packaged upstream, with the shims that it needs on a Triton before 3.8."""

import functools
import importlib.util


def old_triton():
    """Whether this is Triton 3.6, on which upstream's `reduce`, and with it split-K, does not compile."""
    import triton

    return triton.__version__.startswith("3.6")


@functools.cache
def load_upstream():
    """Return the `triton_kernels` package with its main modules imported, or None if it is not installed."""
    if not (importlib.util.find_spec("triton") and importlib.util.find_spec("triton_kernels")):
        return None
    import triton
    from triton.language import target_info

    if not hasattr(target_info, "is_hip_gfx1250"):
        target_info.is_hip_gfx1250 = triton.constexpr_function(_never)
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8):
        triton.JITFunction.def_file_line_number = triton.JITFunction.def_file_col_number = 1

    import triton_kernels.matmul
    import triton_kernels.swiglu
    import triton_kernels.tensor
    import triton_kernels.topk

    if old_triton():
        triton_kernels.matmul.update_opt_flags_constraints({"split_k": 1})
    return triton_kernels


def _never():
    return False
