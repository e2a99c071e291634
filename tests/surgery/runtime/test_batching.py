import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surgery.runtime.partial_forward import capture_activations
from surgery.runtime.sequences.batching import pad_rows, split_batches
from tests import tiny


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=12), max_size=12), st.sampled_from([None, 3]))
def test_batches_cover_the_rows_in_order_within_the_limits(rows, max_rows):
    batches = [rows[span] for span in split_batches(rows, 10, max_rows)]
    assert [row for batch in batches for row in batch] == rows
    for batch in batches:
        tokens, mask = pad_rows(batch)
        assert len(batch) == 1 or (tokens.numel() <= 10 and len(batch) <= (max_rows or 10))
        assert tokens[mask].tolist() == [token for row in batch for token in row]


def test_a_partial_pass_gives_the_hidden_states_and_runs_no_later_layer():
    model, tokens = tiny.build_model(), torch.tensor([[5, 9, 14]])
    expected, blocks = model(tokens, output_hidden_states=True).hidden_states, model.model.layers
    blocks[2].register_forward_pre_hook(lambda *_: pytest.fail("layer 2 ran"))
    inputs, outputs = capture_activations(model, tokens, inputs=[blocks[0]], outputs=[blocks[1]])
    assert torch.equal(inputs[blocks[0]], expected[0]) and torch.equal(outputs[blocks[1]], expected[2])
