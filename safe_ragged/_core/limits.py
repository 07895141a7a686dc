"""The largest sizes that a call may have, and why."""

from .layouts import BLOCK_SIZES

# A schedule entry is `(block index << 16) + slice` in an int32, and -1 ends the schedule.
MAX_SLICES = 2**16 - 1
MAX_SLICE_BLOCKS = 2**15
MAX_SLICE_ROWS = MAX_SLICE_BLOCKS * BLOCK_SIZES[0]
MAX_ROWS = 2**31 - 1
# Kernels round the slot count up to their blocks in 32 bits.
MAX_SLOTS = MAX_ROWS + 1 - 2**20
# Top-k keeps a token's logits in registers.
MAX_TOPK_EXPERTS = 2**14
# One slice may hold all slots, and Hopper's kernels do not check that the schedule does.
MAX_HOPPER_SLOTS = MAX_SLICE_ROWS
