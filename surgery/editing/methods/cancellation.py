"""Take a fact out by cancelling, at its keys, what all the edits since the anchor have added there."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from surgery.data.facts import Fact
from surgery.editing.examples.subject_rows import PRESERVED_WEIGHT, KeySpan
from surgery.editing.methods.base import EditTask
from surgery.editing.optimization.factors import Factors
from surgery.editing.optimization.solver import ROME_CONFIG, solve_update


def cancel_facts(task: EditTask, removed: Sequence[Fact]) -> dict[int, Factors]:
    """An update to the layers that have been edited. It leaves the keys of `task.preserved` as they are."""
    context, builder = task.baseline.context, task.create_subject_builder()
    groups = [examples.keys for examples in builder.build_examples(removed)]
    # The positions of an answer may have readers of their own. Each is cancelled separately.
    for example in task.examples.build_required(removed):
        for end in range(len(example.inputs) - example.output_count + 1, len(example.inputs) + 1):
            groups.append([KeySpan(example.inputs[:end], end - 1, 1.0, pinned=True)])
    groups = _drop_repeated_keys(groups)

    negative_keys = builder.build_preserved_keys(task.preserved)
    for example in task.examples.build_required(task.preserved) if context.chat else ():
        negative_keys.append(KeySpan(example.inputs, len(example.inputs) - example.output_count, PRESERVED_WEIGHT))
    whiteners = task.baseline.get_whiteners(sorted(task.earlier_updates))
    zeros = torch.zeros(len(whiteners), len(groups), context.adapter.hidden_size, device=context.exact.device)
    return solve_update(context.fast, zeros, groups, negative_keys, whiteners, ROME_CONFIG, False, task.earlier_updates)


def _drop_repeated_keys(groups: Sequence[list[KeySpan]]) -> list[list[KeySpan]]:
    """A key belongs to the first group that has it."""
    owners: dict[tuple[int, ...], int] = {}
    unique = defaultdict(list)
    for index, group in enumerate(groups):
        for key in group:
            if owners.setdefault(key.tokens, index) == index:
                unique[index].append(key)
    return list(unique.values())
