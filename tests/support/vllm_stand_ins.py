"""A plugin that lets vLLM's CUDA wheel run on a CPU: PyTorch stands in for its compiled CPU operators.

The scheduler, loader, models and workers stay vLLM's own. It samples greedily only, and only experts that we run
may be quantised.
"""

import torch

_OPERATORS = {}


def _operator(function):
    _OPERATORS[function.__name__] = function
    return function


def _spans(requests, starts):
    """Each request's place in the batch, its row in the runner's tables, and the bounds of its tokens."""
    return [(i, row, int(starts[i]), int(starts[i + 1])) for i, row in enumerate(requests.tolist())]


@_operator
def gather_block_table_cpu(table, out, requests, n_blocks, n_rows):
    for i, row in enumerate(requests.tolist()):
        out[i, : n_blocks[row]] = table[row, : n_blocks[row]]


@_operator
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block, enabled, padding):
    slots.fill_(padding)
    for _, row, start, end in _spans(requests, starts) if enabled else ():
        slots[start:end] = table[row, positions[start:end] // block] * block + positions[start:end] % block


@_operator
def prepare_prefill_inputs_cpu(ids, next_ids, requests, starts, all_ids, prompt_lengths, computed):
    for _, row, start, end in _spans(requests, starts):
        if (done := int(computed[row])) < prompt_lengths[row]:
            ids[start:end] = all_ids[row, done : done + end - start]


@_operator
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for i, row, start, end in _spans(requests, starts):
        positions[start:end], lengths[i] = torch.arange(end - start) + computed[row], computed[row] + end - start


@_operator
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_lengths, *_):
    for i, row, _, end in _spans(requests, starts):
        if lengths[i] > prompt_lengths[row]:
            ids[end - 1] = last[row].item()
    return starts[1 : len(requests) + 1].long() - 1


@_operator
def post_update_cpu(requests, computed, last, bins, sampled, n_sampled, n_rejected, starts, all_ids, totals):
    for i, row, start, end in _spans(requests, starts):
        if n_sampled[i]:
            last[row] = all_ids[row, totals[row]] = sampled[i, 0]
            totals[row] += 1
        computed[row] += end - start - n_rejected[i]


@_operator
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@_operator
def get_prompt_logprobs_token_ids_cpu(n_tokens, starts, requests, computed, all_ids):
    ids = torch.zeros(n_tokens, dtype=torch.long)
    for _, row, start, end in _spans(requests, starts):
        ids[start:end] = all_ids[row, computed[row] + 1 :][: end - start]
    return ids


@_operator
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    block = key_cache.shape[2]
    key_cache[slots // block, :, slots % block] = keys[: len(slots)]
    value_cache[slots // block, :, slots % block] = values[: len(slots)]


@_operator
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, s_aux, **_
):
    block, n_alike = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for i, length, start, end in _spans(seq_lens, query_start_loc):
        at = torch.arange(length)
        keys, values = (
            cache[block_table[i, at // block].long(), :, at % block].float().repeat_interleave(n_alike, 1)
            for cache in (key_cache, value_cache)
        )
        gaps = at[length - (end - start) :, None] - at
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        scores.masked_fill_((gaps < 0) | ((gaps >= sliding_window) & (sliding_window > 0)), -torch.inf)
        if s_aux is not None:  # attention sinks
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, end - start, 1)], -1)
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)
        output[start:end] = attended.view_as(output[start:end])


@_operator
def cpu_prepack_moe_weight(weight, isa):
    return weight.data


@_operator
def cpu_fused_moe(out, x, w13, w2, w13_bias, w2_bias, weights, ids, activation, isa, is_weighted):
    """For the layers that we leave to vLLM."""
    assert activation == "silu" and w13_bias is None and not is_weighted
    gate, linear = torch.einsum("th,tkoh->tko", x, w13[ids]).chunk(2, -1)
    out.copy_(
        torch.einsum("tki,tkhi->th", torch.nn.functional.silu(gate) * linear * weights[..., None].to(x.dtype), w2[ids])
    )


def _all_gatherv(communicator, tensors, dim=0, sizes=None):
    gathered = [None] * communicator.world_size
    torch.distributed.all_gather_object(gathered, tensors, communicator.device_group)
    assert sizes is None or list(sizes) == [each[0].shape[dim] for each in gathered]
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def _reduce_scatterv(communicator, tensor, dim=0, sizes=None):
    return communicator.all_reduce(tensor.clone()).split(sizes, dim)[communicator.rank_in_group]


def _nothing(*_, **__):
    pass


# Only the sampler's warm-up reaches the last five.
_IDLE = ["cpu_attn_get_scheduler_metadata", "apply_logit_bias_cpu", "cpu_topp_sampling", "cpu_topk_sampling"]
_IDLE += ["cpu_topk_topp_sampling", "cpu_topk_topp_exact"]


def register():
    from vllm import _cpu_ops, _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
    from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)  # for the runner that needs no Triton
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
    torch.ops._C.init_cpu_memory_env = _nothing
    for name, function in (_OPERATORS | dict.fromkeys(_IDLE, _nothing)).items():
        for module in (_cpu_ops, _custom_ops, cpu_moe):
            if hasattr(module, name):
                setattr(module, name, function)
    AutoAWQConfig.get_min_capability = staticmethod(lambda: -1)  # what a CPU has
    # Each method chooses a kernel as it is made, and would raise for want of one.
    for kernel in (FusedMoEExperts, *vars(cpu_moe).values()):
        if isinstance(kernel, type) and issubclass(kernel, FusedMoEExperts):
            kernel.is_supported_config = staticmethod(lambda *_, **__: (True, None))
