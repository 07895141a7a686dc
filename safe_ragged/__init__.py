"""A Mixture-of-Experts layer for one `torch.compile` graph: ragged metadata, routing and expert kernels.

The names in `__all__` here, in `safe_ragged.compat`, `safe_ragged.distributed`, `safe_ragged.peft` and
`safe_ragged.transformers` are the public surface.
"""

from .activations import ClampedSwiGLU
from .balancing import Routed
from .buffers import PaddedLayout, Region
from .combine import weighted_sum
from .layer import MoE
from .matmul import ragged_matmul
from .metadata import (
    RaggedTensorMetadata,
    make_ragged_tensor_metadata,
    ragged_metadata_fields,
    remap_ragged_tensor_metadata,
)
from .moe import moe_experts
from .presorted import sorted_experts
from .routing import Routing, route, topk_route
from .warming import warm_up
from .weights import LoRA, QuantizedWeights, quantize

__version__ = "0.1.0"

__all__ = [
    "ClampedSwiGLU",
    "LoRA",
    "MoE",
    "PaddedLayout",
    "QuantizedWeights",
    "RaggedTensorMetadata",
    "Region",
    "Routed",
    "Routing",
    "make_ragged_tensor_metadata",
    "moe_experts",
    "quantize",
    "ragged_matmul",
    "ragged_metadata_fields",
    "remap_ragged_tensor_metadata",
    "route",
    "sorted_experts",
    "topk_route",
    "warm_up",
    "weighted_sum",
]
