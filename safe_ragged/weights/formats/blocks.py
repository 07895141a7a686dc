"""A matrix cut into the blocks that share a scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def to_blocks(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """`[blocks of rows, rows, blocks of columns, columns]` in float32, filled up with zeros."""
    height, width = (max(min(size, whole), 1) for size, whole in zip(block, matrix.shape, strict=True))
    padded = pad(matrix.float(), (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    return padded.reshape(padded.shape[0] // height, height, padded.shape[1] // width, width)


def from_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]]


def scale_blocks_(matrix: Tensor, width: int, scales: Tensor) -> None:
    """Multiply in place, by a column of `scales` for every `width` columns. The last block may be partial."""
    if partial := matrix.shape[1] % width:
        matrix[:, -partial:].mul_(scales[:, -1:])
        matrix, scales = matrix[:, :-partial], scales[:, :-1]
    matrix.view(*scales.shape, width).mul_(scales.unsqueeze(2))


def largest_in_blocks(blocks: Tensor) -> Tensor:
    """The largest magnitude in each block, and NaN for an infinity."""
    return blocks.abs().amax((1, 3), keepdim=True).nan_to_num(torch.nan, torch.nan)
