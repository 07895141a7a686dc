"""The right results, in plain Python and plain loops, written from the definitions."""

from itertools import accumulate

import torch

BLOCK_SIZES = [16, 32, 64, 128, 256] if torch.version.hip else [16, 32, 64, 128]
FIELDS = ("slice_sizes", "slice_offs", "block_offs_data", "block_schedule_data")


def as_lists(metadata):
    return {name: getattr(metadata, name).tolist() for name in FIELDS}


def _padded(values, length):
    return values + [-1] * (length - len(values))


def metadata(sizes, rows):
    safe, left = [], rows
    for size in sizes:
        safe.append(min(max(size, 0), left))
        left -= safe[-1]
    used = min(len(sizes), rows)
    width = used + (rows - used) // 16
    counts = [[-(-size // block) for size in safe] for block in BLOCK_SIZES]
    schedules = [[(j << 16) + i for i, count in enumerate(row) for j in range(count)] for row in counts]
    return {
        "slice_sizes": safe,
        "slice_offs": [0, *accumulate(safe)],
        "block_offs_data": [[0, *accumulate(row)] for row in counts],
        "block_schedule_data": [_padded(schedule, width) for schedule in schedules],
    }


def remap(source, slice_map):
    n = len(slice_map)
    old_of = {}
    for old, new in enumerate(slice_map):
        if 0 <= new < n:
            old_of.setdefault(new, old)
    new_of = {old: new for new, old in old_of.items()}

    def moved(values):
        return [values[old_of[new]] if new in old_of else -1 for new in range(len(values))]

    block_offs, schedules = [], []
    for offs, schedule in zip(source["block_offs_data"], source["block_schedule_data"], strict=True):
        entries = [divmod(entry, 65536) for entry in schedule if entry != -1]
        kept = [block * 65536 + new_of[old] for block, old in entries if old in new_of]
        schedules.append(_padded(kept, len(schedule)))
        block_offs.append(moved(offs))
        block_offs[-1][max(old_of, default=-1) + 1] = len(kept)
    return {
        "slice_sizes": moved(source["slice_sizes"]),
        "slice_offs": moved(source["slice_offs"]),
        "block_offs_data": block_offs,
        "block_schedule_data": schedules,
    }


def routing_as_lists(routing):
    indices = {name: getattr(routing, name).tolist() for name in ("scatter_indx", "gather_indx", "row_indx")}
    return {**as_lists(routing.metadata), **indices}


def routing(expert_ids, n_experts, expert_map=None):
    n_tokens, k = expert_ids.shape
    ids = expert_ids.flatten().tolist()
    if expert_map is not None:
        table = expert_map.tolist()
        ids = [table[i] if 0 <= i < len(table) else -1 for i in ids]
    slots = sorted((slot for slot, i in enumerate(ids) if 0 <= i < n_experts), key=ids.__getitem__)
    sizes, rows = [0] * n_experts, [-1] * len(ids)
    for row, slot in enumerate(slots):
        sizes[ids[slot]] += 1
        rows[slot] = row
    return {
        **metadata(sizes, len(ids)),
        "scatter_indx": _padded(slots, len(ids)),
        "gather_indx": _padded([slot // k for slot in slots], len(ids)),
        "row_indx": [rows[token * k : (token + 1) * k] for token in range(n_tokens)],
    }


def swiglu(pre):
    gate, linear = pre.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * linear


def experts(x, expert_ids, weights, w_up, w_down, b_up=None, b_down=None, activation=swiglu):
    """The expert layer as a loop of `linear` calls, in the dtype of the arguments."""
    out = None
    for e in range(len(w_up)):
        token, j = torch.where(expert_ids == e)
        pre = torch.nn.functional.linear(x[token], w_up[e].T, None if b_up is None else b_up[e])
        rows = torch.nn.functional.linear(activation(pre), w_down[e].T, None if b_down is None else b_down[e])
        out = rows.new_zeros(x.shape) if out is None else out
        out = out.index_add(0, token, (rows * weights[token, j, None]).to(out.dtype))
    return out
