"""The experts' matrices, as they travel from a public function to a back end."""

from .formats import DENSE, FORMATS, Format, format_for, round_rows
from .low_rank import LoRA, LowRank, check_lora
from .projection import Projection, can_pair, check_packing, check_projection, flatten_packing, rebuild
from .quantized import QuantizedWeights, quantize
from .stored import QuantizableExperts

__all__ = [
    "DENSE",
    "FORMATS",
    "Format",
    "LoRA",
    "LowRank",
    "Projection",
    "QuantizableExperts",
    "QuantizedWeights",
    "can_pair",
    "check_lora",
    "check_packing",
    "check_projection",
    "flatten_packing",
    "format_for",
    "quantize",
    "rebuild",
    "round_rows",
]
