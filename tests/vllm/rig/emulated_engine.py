"""vLLM's CPU platform without its compiled library, so that rocke's emulator does the work.

The library's bookkeeping is done here in Python, for greedy decoding with no draft tokens.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, DeviceCapability

# The CPU platform would change these, and so compile neither piecewise nor through vLLM's IR.
AS_ON_A_GPU = ("mode", "backend", "ir_enable_torch_wrap")


class EmulatedPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # which has a model runner that needs no Triton

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm import _cpu_ops
        from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
        from vllm.model_executor.determinism import batch_invariant

        compilation = vllm_config.compilation_config
        asked = {name: getattr(compilation, name) for name in AS_ON_A_GPU}
        super().check_and_update_config(vllm_config)
        for name, value in asked.items():
            setattr(compilation, name, value)
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, group: out.copy_(x / scale)
        batch_invariant.init_batch_invariance = lambda: None  # it puts Triton in PyTorch's ops
        FixFunctionalizationPass.__call__ = lambda self, graph: None  # for the library's ops
        for function in BOOKKEEPING:
            setattr(_cpu_ops, f"{function.__name__}_cpu", function)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on CUDA and ROCm, the back end is asked whether it takes the layer."""
        if reasons := selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 4), **attn_selector_config._asdict()
        ):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()


def requests(indices, starts):
    """Each request's index in the runner's tables, and its tokens in the batch."""
    starts = starts.tolist()
    return [(index, slice(*starts[i : i + 2])) for i, index in enumerate(indices.tolist())]


def length(span):
    return span.stop - span.start


def gather_block_table(table, output, indices, counts, padded):
    for row, index in enumerate(indices.tolist()):
        output[row, : counts[index]] = table[index, : counts[index]]


def compute_slot_mapping(table, slots, indices, starts, positions, page_size, enabled, padding):
    slots.fill_(padding)
    for index, span in requests(indices, starts) if enabled else ():
        at = positions[span]
        slots[span] = table[index, at // page_size] * page_size + at % page_size


def prepare_prefill_inputs(ids, next_tokens, indices, starts, all_ids, prompt_lengths, computed):
    for index, span in requests(indices, starts):
        if computed[index] < prompt_lengths[index]:
            ids[span] = all_ids[index, computed[index] :][: length(span)]


def prepare_pos_seq_lens(indices, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (index, span) in enumerate(requests(indices, starts)):
        lengths[row] = computed[index] + length(span)
        positions[span] = computed[index] + torch.arange(length(span))


def combine_sampled_and_draft_tokens(ids, indices, last, starts, lengths, prompt_lengths, *drafts):
    for row, (index, span) in enumerate(requests(indices, starts)):
        if lengths[row] > prompt_lengths[index]:
            ids[span] = last[index]
    return starts[1 : len(indices) + 1].long() - 1


def gumbel_sample(logits, indices, temperature, *noise):
    assert not temperature[indices].any(), "the rig only decodes greedily"
    return logits.argmax(-1)


def post_update(indices, computed, last, bins, tokens, counts, rejected, starts, all_ids, totals):
    for row, (index, span) in enumerate(requests(indices, starts)):
        computed[index] += length(span)
        if counts[row]:
            last[index] = all_ids[index, totals[index]] = tokens[row, 0]
            totals[index] += 1


BOOKKEEPING = (
    gather_block_table,
    compute_slot_mapping,
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    gumbel_sample,
    post_update,
)
