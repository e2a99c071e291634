import pytest
import torch
from torch import nn

import ledger
import scanner
from surgery import Metric, Specimen, UncommittedChanges
from tests import tiny


class Constant(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.value = nn.Parameter(torch.tensor(values))

    def forward(self, x):
        return self.value.expand_as(x)


class Block(nn.Module):
    """Only the stream's first dimension is read, so `unread` has no effect on the output."""

    def __init__(self):
        super().__init__()
        self.read, self.unread = Constant(3.0, 0.0), nn.Sequential(Constant(0.0, 4.0))
        self.uncalled = Constant(0.0, 0.0)

    def forward(self, state, inputs):
        return state + self.read(state) + self.unread(state), inputs


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, inputs):
        state = torch.zeros(len(inputs), 2)
        for _ in range(3):
            state, inputs = self.block(state, inputs)
        return state[:, 0]


INPUTS = torch.arange(1.0, 41).view(4, 2, 5)
TOKENS = torch.randint(2, 300, (4, 12), generator=torch.Generator().manual_seed(0))
SCORE = Metric("score", lambda model, inputs: model(inputs) * inputs[:, 0, 0], INPUTS)


def test_share_is_the_norm_of_the_write_over_that_of_the_stream():
    rows = scanner.census(RecurrentModel(), INPUTS, ["block.read", "block.unread.0"]).rows
    mean = (1 + 1 / 2 + 1 / 3) / 3  # The stream's norm is 5, then 10, then 15.
    assert [row.share for row in rows] == pytest.approx([0.6 * mean, 0.8 * mean])
    assert [(row.stream, row.positions) for row in rows] == [("block", 12)] * 2
    assert scanner.census(RecurrentModel(), INPUTS, blocks="block").rows[0].share == pytest.approx(mean)


def test_severing_a_large_write_that_nothing_reads_costs_nothing():
    model = RecurrentModel()
    read_row, unread_row = scanner.severance(model, SCORE, ["block.unread", "block.read"]).rows
    assert (unread_row.module, unread_row.cost, unread_row.low, unread_row.high) == ("block.unread", 0, 0, 0)
    assert read_row.low < read_row.cost == pytest.approx(9 * 16) and read_row.severed == 0
    with scanner.severed(model, blocks="block"):
        assert not model(INPUTS).any()
    assert model(INPUTS).tolist() == [9] * 4


def test_a_block_that_adds_in_place_is_measured_and_severed_against_its_original_input():
    class InPlace(nn.Module):
        def forward(self, x):
            return x.mul_(2)

    model = nn.Sequential(InPlace())
    assert scanner.census(model, INPUTS.clone(), blocks="0").rows[0].share == pytest.approx(0.5)
    with scanner.severed(model, blocks="0"):
        assert torch.equal(model(INPUTS.clone()), INPUTS)


def test_a_user_modules_argument_named_residual_isnt_treated_as_the_stream():
    class Doubler(nn.Module):
        def forward(self, residual):
            return 2 * residual

    model = nn.Sequential(Doubler())
    with scanner.severed(model, "0"):
        assert not model(INPUTS).any()


def test_a_mask_of_another_shape_than_the_tokens_is_refused():
    with pytest.raises(ledger.UsageError, match=r"\[4, 12\] and \[4, 8\]"):
        scanner.census(tiny.build_model(num_hidden_layers=1), TOKENS, mask=torch.ones(4, 8))


def test_turnover_follows_each_state_and_restarts_at_each_call():
    rows = scanner.turnover(RecurrentModel(), lambda model: [model(INPUTS), model(INPUTS[:1])], "block").rows
    assert [row.turnover for row in rows] == pytest.approx([1, 1 / 2, 1 / 3])
    assert [row.turnover for row in scanner.turnover(RecurrentModel(), INPUTS, "block", part=1).rows] == [0, 0, 0]


def test_each_measurement_is_recorded_against_its_revision_and_has_a_table_and_a_plot(tmp_path):
    specimen = Specimen.create(tmp_path / "net", RecurrentModel())
    for result in (
        scanner.census(specimen, INPUTS, "block.read"),
        scanner.severance(specimen, SCORE, "block.read"),
        scanner.turnover(specimen, INPUTS, "block"),
    ):
        details = specimen.ledger.record(result.record.number).details
        assert (details["revision"], details["state"]) == (0, specimen.record.state)
        assert details["rows"] == result.to_json()["rows"]
        assert "block" in str(result) and "revision 0" in result.plot().axes[0].get_title()
    specimen.model.block.read.value.data += 1
    with pytest.raises(UncommittedChanges, match="revision 0"):
        scanner.census(specimen, INPUTS, "block.read")
    assert specimen.ledger.head.number == 3 and specimen.ledger.verify().ok


@pytest.mark.parametrize("name", ["block.uncalled", "block.missing"])
def test_an_uncalled_or_missing_module_is_refused(name):
    for instrument, argument in ((scanner.census, INPUTS), (scanner.severance, SCORE), (scanner.turnover, INPUTS)):
        with pytest.raises(ledger.UsageError, match=name):
            instrument(RecurrentModel(), argument, name)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "opt", "gptj", "mixtral", "mamba", "bloom", "gemma2"])
def test_severing_every_default_writer_equals_skipping_every_block(model_type):
    model = tiny.build_model(model_type, num_hidden_layers=2)
    rows = scanner.census(model, TOKENS).rows
    with scanner.severed(model):
        severed_logits = model(TOKENS, use_cache=False).logits
    with scanner.severed(model, {row.stream for row in rows}, blocks=[row.stream for row in rows]):
        assert torch.allclose(severed_logits, model(TOKENS, use_cache=False).logits, atol=1e-5)
    assert len({row.stream for row in rows}) == 2 and all(0 < row.share < 1.5 for row in rows)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "opt"])
def test_the_census_measures_the_write_that_reaches_the_stream_and_excludes_padding(model_type):
    model = tiny.build_model(model_type, num_hidden_layers=1)
    attention, ffn = (row.module for row in scanner.census(model, TOKENS).rows)
    mask = (torch.arange(12) < 8).expand(4, -1)
    for severed_name, measured_name in ((attention, ffn), (ffn, attention)):
        with scanner.severed(model, severed_name):
            module_row = scanner.census(model, TOKENS, measured_name, mask=mask).rows[0]
            block_row = scanner.census(model, TOKENS[:, :8], blocks=module_row.stream).rows[0]
        assert module_row.share == pytest.approx(block_row.share, rel=1e-4)
