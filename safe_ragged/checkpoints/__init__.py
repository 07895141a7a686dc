"""From a checkpoint's tensors and its `quantization_config` to packed matrices. It imports no framework.

The files decide. `find_matrices` groups their tensors by name, `resolve` tells each matrix's format from shapes and
dtypes and holds it against the config's `Recipe`, and a `Stack` joins the matrices of a layer's experts.
"""

from .config import SIDECAR, Recipe, Scheme, is_readable, read_recipe, read_sidecar
from .headers import FileTensor, Header, header_of, open_tensors, read_headers
from .layouts import Fetch
from .matrices import Matrix, dense_matrix, resolve
from .names import Group, find_matrices, is_cache_scale, is_quantized_dtype, looks_quantized
from .packing import Packing
from .stacks import Stack

__all__ = [
    "SIDECAR",
    "Fetch",
    "FileTensor",
    "Group",
    "Header",
    "Matrix",
    "Packing",
    "Recipe",
    "Scheme",
    "Stack",
    "dense_matrix",
    "find_matrices",
    "header_of",
    "is_cache_scale",
    "is_quantized_dtype",
    "is_readable",
    "looks_quantized",
    "open_tensors",
    "read_headers",
    "read_recipe",
    "read_sidecar",
    "resolve",
]
