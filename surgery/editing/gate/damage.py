"""What the edits since the anchor have done to text that has nothing to do with them."""

import functools
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from surgery.data.facts import PLACEHOLDER, Fact
from surgery.data.templates import BUILTIN_TEMPLATES
from surgery.data.tokenization import Tokens
from surgery.editing.statistics.baseline import Baseline
from surgery.evaluation.predictions import compute_logits, predict_next_tokens

# The anchor's predictions are kept for this many tokens a position. The others count as one.
TOP_TOKENS = 256
# The facts' own prompts about other names are a third of the probes, so that an attractor confined to them shows.
OWN_PROBES = 12


class DamageMeter:
    def __init__(self, baseline: Baseline) -> None:
        self.baseline, self.context = baseline, baseline.context

    def measure_damage(self, matrices: Mapping[int, Tensor], facts: Sequence[Fact]) -> dict[str, float]:
        """The figures of the model with these down-projections in place of its own."""
        context, reference, anchor_matrices = self.context, self._reference, self.baseline.read_edited_matrices()
        own_probes = self._build_own_probes(facts)
        with context.override_weights(anchor_matrices):
            answers_before = reference["probes"].tolist() + predict_next_tokens(context.exact, own_probes)
        with context.override_weights(matrices):
            answers_after = predict_next_tokens(context.exact, self._probes + own_probes)
            best_after, log_probabilities = self._predict(
                lambda indices, logits: (logits.argmax(-1), logits.gather(1, reference["tokens"][indices]))
            )
        best_before = reference["tokens"][:, 0]
        current = {layer: context.get_matrix(layer) for layer in anchor_matrices}
        growths = [
            (matrix.float() - anchor).norm() / anchor.norm()
            for layer, matrix in (current | dict(matrices)).items()
            for anchor in [self.baseline.read_matrix(layer).float()]
        ]
        gains = (
            _compute_top_gain(answers_before, answers_after),
            _compute_top_gain(best_before.tolist(), best_after.tolist()),
        )
        return {
            "drift": _compute_divergence(reference["log_probabilities"], log_probabilities),
            "attractor": max(gains),
            "repetition": self._compute_echo_share(best_after) - self._compute_echo_share(best_before),
            "growth": float(torch.tensor([0, *growths]).max()),
        }

    @functools.cached_property
    def _rows(self) -> list[Tokens]:
        return [self.context.encoder.prefix_tokens + text for text in self.baseline.corpus.held_out_texts]

    @functools.cached_property
    def _probes(self) -> list[Tokens]:
        pairs = zip(
            BUILTIN_TEMPLATES["en"].question[: 2 * OWN_PROBES], self.baseline.corpus.held_out_names, strict=False
        )
        return [self.context.encoder.encode_prompt(question.replace(PLACEHOLDER, name)) for question, name in pairs]

    @functools.cached_property
    def _reference(self) -> dict[str, Tensor]:
        rows, probes, runner = self._rows, self._probes, self.context.exact

        def compute() -> dict[str, Tensor]:
            tokens, log_probabilities = self._predict(
                lambda _, logits: logits.topk(min(TOP_TOKENS, logits.shape[1]))[::-1]
            )
            answers = torch.tensor(predict_next_tokens(runner, probes))
            return {"log_probabilities": log_probabilities, "tokens": tokens, "probes": answers}

        arrays = self.baseline.get_cached(f"gate {hash((*rows, *probes))}", compute)
        return {name: torch.from_numpy(array).to(runner.device) for name, array in arrays.items()}

    def _build_own_probes(self, facts: Sequence[Fact]) -> list[Tokens]:
        rng, encoder = random.Random(0), self.context.encoder
        names = rng.sample(self.baseline.corpus.held_out_names, OWN_PROBES) if facts else []
        texts = [rng.choice(facts).phrases[0].with_subject(name).text for name in names]
        return [encoder.encode_prompt(text)[: encoder.context_length] for text in texts]

    def _predict(self, select: Callable[[Tensor, Tensor], tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
        """The tokens and log-probabilities that `select` picks, after each held-out token but a text's first two."""
        starts = [len(self.context.encoder.prefix_tokens) + 2] * len(self._rows)
        batches = [
            (indices, *select(indices, torch.log_softmax(logits, -1, out=logits)))
            for indices, logits in compute_logits(self.context.exact, self._rows, starts)
        ]
        indices, tokens, log_probabilities = map(torch.cat, zip(*batches, strict=True))
        return tokens[indices.argsort()], log_probabilities[indices.argsort()]

    def _compute_echo_share(self, predictions: Tensor) -> float:
        """The share of positions whose prediction is one of the last three tokens: a loop's first step."""
        texts = torch.tensor(self.baseline.corpus.held_out_texts, device=predictions.device)
        return float((texts.unfold(1, 3, 1).flatten(0, 1) == predictions[:, None]).any(1).float().mean())


def _compute_divergence(before: Tensor, after: Tensor) -> float:
    """Mean KL divergence, from log-probabilities of the same likely tokens. The rest are merged into one outcome."""
    p, q = (torch.cat([x, (1 - x.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()], 1) for x in (before, after))
    return float((p.exp() * (p - q)).sum(1).mean().clamp(min=0))


def _compute_top_gain(before: Sequence[int], after: Sequence[int]) -> float:
    """The largest share of the answers that one token has gained."""
    return max((Counter(after) - Counter(before)).values(), default=0) / len(after)
