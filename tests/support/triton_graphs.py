"""A check that calls to the GPU set can be captured in a CUDA graph."""

import torch

from ullage_kernels.gpu.launch import compiled_variant_count


def check_replay(issue, change_inputs, eager, replayed):
    """`issue(out)` is captured, and must follow the changed inputs without compiling or allocating.

    In a dry run there is no graph, and the calls are made again.
    """
    issue(eager)
    before, variant_count = eager.clone(), compiled_variant_count()
    if eager.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            issue(replayed)

    change_inputs()
    allocation_count = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    issue(eager)
    assert torch.cuda.memory_stats().get("allocation.all.allocated", 0) == allocation_count
    if eager.is_cuda:
        graph.replay()
        assert allocation_count > 0 and variant_count > 0
    else:
        issue(replayed)
    assert replayed.equal(eager) and not replayed.equal(before)
    assert compiled_variant_count() == variant_count
