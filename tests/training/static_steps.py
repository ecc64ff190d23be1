"""Checks, without a GPU, that a task's training step can be captured as a CUDA graph."""

import torch
from torch._dynamo.testing import CompileCounter

from mobility.training.task import ShardContext


def assert_steps_are_static(task, table, step_count=4, shape_count=1):
    """`shape_count` is the maximum number of distinct shapes in an epoch's plan."""
    cpu, meta = torch.device("cpu"), torch.device("meta")
    examples = task.load_examples(table, ShardContext(cpu, step_count, is_training=True))
    plan = [indices for completed_fraction in (0.0, 0.9) for indices in examples.plan_epoch(completed_fraction)]
    indices_by_shape = {indices.shape: indices for indices in plan}
    assert len(plan) == 2 * step_count
    assert len(indices_by_shape) <= shape_count

    # Meta tensors have no values, so a synchronisation, a data-dependent shape or a host operand raises.
    meta_examples = task.load_examples(table, ShardContext(meta, step_count, is_training=True))
    meta_module = task.create_module().to(meta)
    for indices in indices_by_shape.values():
        meta_module(*meta_examples.build_batch(indices.to(meta))).backward()

    module, counter = task.create_module(), CompileCounter()
    torch.compiler.reset()
    step = torch.compile(
        lambda indices: module(*examples.build_batch(indices)), backend=counter, fullgraph=True, dynamic=False
    )
    with torch._dynamo.config.patch(allow_rnn=True):
        assert all(step(indices).isfinite() for indices in plan)
    assert counter.frame_count == len(indices_by_shape)
