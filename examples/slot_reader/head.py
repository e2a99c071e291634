"""The head: slots that read the words several times through one shared block, and then point at them.

A sublayer returns only its write, and its parent adds that to the stream. So the instruments can measure or sever any
sublayer by name, and one wrapped in `surgery.Gated` initially outputs zero.
"""

import torch
from task import POINTERS
from torch import Tensor, nn

PASS_COUNT = 7


class Attention(nn.Module):
    """Each row of `x` reads the rows of `source` that `mask` allows."""

    def __init__(self, width: int, inner_width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, inner_width), nn.Linear(width, 2 * inner_width)
        self.out = nn.Linear(inner_width, width)

    def forward(self, x: Tensor, source: Tensor, mask: Tensor | None = None) -> Tensor:
        parts = self.query(self.norm(x)), *self.key_value(nn.functional.layer_norm(source, x.shape[-1:])).chunk(2, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attention_mask = None if mask is None else mask[:, None, None]
        attended = nn.functional.scaled_dot_product_attention(query, key, value, attention_mask)
        return self.out(attended.transpose(1, 2).flatten(2))


class Mixer(nn.Module):
    """Attention among the rows of `x`, and then a feed-forward network."""

    def __init__(self, width: int, inner_width: int, heads: int) -> None:
        super().__init__()
        self.attention = Attention(width, inner_width, heads)
        self.ffn = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * inner_width), nn.GELU(), nn.Linear(2 * inner_width, width)
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        write = self.attention(x, x, mask)
        return write + self.ffn(x + write)


class Hint(nn.Module):
    """The positive control: it writes a learned vector to the words of the cued fact, which it is given."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.randn(width))

    def forward(self, _words: Tensor, is_cued: Tensor) -> Tensor:
        return is_cued * self.vector


def build_reader(width: int) -> Attention:
    return Attention(width, width // 8, heads=4)


def build_slot_mixer(width: int) -> Mixer:
    return Mixer(width, width // 8, heads=4)


def build_word_block(width: int) -> Mixer:
    return Mixer(width, width, heads=8)


class Block(nn.Module):
    """One pass. `banks` read slots from words, `mixers` mix slots, and `feedback` lets the words read the slots."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.banks, self.mixers = nn.ModuleList([build_reader(width)]), nn.ModuleList([build_slot_mixer(width)])
        self.feedback = nn.ModuleList()

    def forward(self, slots: Tensor, words: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        for bank in self.banks:
            slots = slots + bank(slots, words, mask)
        for mixer in self.mixers:
            slots = slots + mixer(slots)
        for sublayer in self.feedback:
            words = words + sublayer(words, slots)
        return slots, words


class WordEncoder(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, width), nn.GELU())
        self.hints, self.blocks = nn.ModuleList(), nn.ModuleList()

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        words = self.projection(states[..., :-1])
        for hint in self.hints:
            words = words + hint(words, states[..., -1:])
        for block in self.blocks:
            words = words + block(words, mask)
        return words


class Head(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.words, self.block = WordEncoder(hidden, width), Block(width)
        self.slots = nn.Parameter(torch.randn(len(POINTERS), width))
        self.pointer_query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """Each pointer's logits over the words: [prompts, pointers, words]."""
        words, slots = self.words(states, mask), self.slots.expand(len(states), -1, -1)
        for _ in range(PASS_COUNT):
            slots, words = self.block(slots, words, mask)
        logits = self.pointer_query(slots) @ words.mT / self.width**0.5
        return logits.masked_fill(~mask[:, None], -torch.inf)


def compute_loss(head: Head, batch: dict[str, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(head(batch["states"], batch["mask"]).mT, batch["pointers"])


def score_prompts(head: Head, data: dict[str, Tensor]) -> Tensor:
    """100 for each prompt whose four pointers are correct, and otherwise 0. Their mean is the accuracy in points."""
    batches = zip(data["states"].split(100), data["mask"].split(100), strict=True)
    predictions = [head(*batch).argmax(-1) for batch in batches]
    return 100.0 * (torch.cat(predictions) == data["pointers"]).all(-1)
