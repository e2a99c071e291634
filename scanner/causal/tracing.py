"""Causal tracing (Meng et al. 2022): corrupt the subject, restore one state, and measure the answer's probability."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ledger import Array, Displayable, Refused, Revision, UsageError, escape_text, format_table, track_progress
from scanner.causal.hooked_patching import HookedPatchingRunner, find_site_modules
from scanner.causal.patching import PatchingRunner
from scanner.causal.settings import TraceSettings
from scanner.models import ModelSource, resolve_model
from surgery import Fact, Unsupported
from surgery.toolkit import (
    ArchitectureAdapter,
    Device,
    ModelRunner,
    Phrase,
    TextEncoder,
    Tokens,
    capture_activations,
    split_windows,
    use_mode,
)

MAX_TOKENS = 256  # The cost is quadratic in the prompt's length.


@dataclass(frozen=True, eq=False)
class Trace(Displayable):
    """The result of `trace`: probabilities of the whole answer. `corrupted` and `restored` are means over samples."""

    tokens: list[str]
    subject: list[int]  # indices into `tokens`
    answer: str
    site: str
    window: int
    clean: float
    corrupted: float
    restored: Array  # [token, layer]

    def __str__(self) -> str:
        return "\n".join(_format_trace(self))

    def format_tokens(self) -> list[str]:
        """The tokens without surrounding spaces, and with an asterisk after each of the subject's."""
        return [token.strip() + "*" * (index in self.subject) for index, token in enumerate(self.tokens)]


@torch.no_grad()
def trace(
    model: ModelSource,
    prompt: str,
    subject: str,
    answer: str | None = None,
    *,
    rev: Revision = None,
    device: Device = None,
    **options: Any,
) -> Trace:
    """Measure how much restoring each clean state recovers an answer after `subject` is corrupted. Records nothing.

    Args:
        model: A tracked directory, or a model from `surgery.open`.
        prompt: The text before the answer, of at most 256 tokens.
        subject: The substring of `prompt` whose embeddings get noise.
        answer: By default the model's most probable next token.
        rev, device: As for `surgery.open`, if `model` is a directory.
        **options: The fields of `TraceSettings`.

    Returns:
        The answer's probability in the clean run, in the corrupted runs, and for each restored token and layer.

    Raises:
        UsageError: An option is out of range, or `prompt` is too long or doesn't contain `subject`.
        surgery.Unsupported: No layer has the site, as with `ffn` in a Mamba.
        Refused: A probability isn't finite.
    """
    settings = TraceSettings(**options)
    phrase = Fact(prompt, subject, "?" if answer is None else answer).phrases[0]
    tracked_model = resolve_model(model, rev, device)
    adapter, decode = tracked_model.adapter, tracked_model.tokenizer.decode
    if not any(find_site_modules(adapter, layer, settings.site) for layer in adapter.layers):
        raise Unsupported(f"no layer of {adapter.architecture} has the site {settings.site}: trace residual instead")
    encoder = TextEncoder(tracked_model.tokenizer, adapter.context_length)
    tokens, subject_indices = _locate_subject(encoder, phrase)
    if answer is None:
        with use_mode(adapter.model, training=False):
            logits = adapter.model(torch.tensor([tokens], device=adapter.model.device), use_cache=False).logits
        answer_tokens: Tokens = (int(logits[0, -1].argmax()),)
    else:
        answer_tokens = encoder.encode_question(phrase.text, answer).answer
    noise = draw_noise(adapter, len(subject_indices), settings)
    arguments = settings.site, tokens, answer_tokens, subject_indices[0], noise
    runner = _create_runner(adapter, settings.site)
    patcher = PatchingRunner(runner, *arguments) if runner else HookedPatchingRunner(adapter, *arguments)

    layer_count = len(adapter.layers)
    window = min(layer_count, settings.window or (1 if settings.site == "residual" else math.ceil(layer_count / 5)))
    columns = []
    with track_progress("Restoring layers", layer_count, "layer") as advance:
        for layer in range(layer_count):
            window_start = layer - window // 2
            columns.append(patcher.restore_layers(range(max(0, window_start), min(layer_count, window_start + window))))
            advance(1)
    restored = torch.stack(columns, dim=1)
    if not (restored.isfinite().all() and math.isfinite(patcher.clean + patcher.corrupted)):
        raise Refused(f"the model's probabilities aren't finite with noise={settings.noise}")
    texts, answer_text = [decode([token]) for token in tokens], decode(answer_tokens).strip()
    return Trace(
        texts, subject_indices, answer_text, settings.site, window, patcher.clean, patcher.corrupted, restored.numpy()
    )


def _create_runner(adapter: ArchitectureAdapter, site: str) -> ModelRunner | None:
    """A verified runner for `PatchingRunner`, or None if the model needs `HookedPatchingRunner`."""
    try:
        runner = ModelRunner(adapter, torch.float32)
        runner.verify()
    except Unsupported:
        return None
    return runner if PatchingRunner.supports(runner, site) else None


def draw_noise(adapter: ArchitectureAdapter, length: int, settings: TraceSettings) -> torch.Tensor:
    """Gaussian noise [samples, length, hidden], of `settings.noise` standard deviations of the embeddings."""
    shape = settings.samples, length, adapter.hidden_size
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(settings.seed))
    return noise.to(adapter.model.device) * (settings.noise * _measure_embedding_std(adapter))


def _measure_embedding_std(adapter: ArchitectureAdapter) -> float:
    """The standard deviation of what a token adds to layer 0's input, after any scaling that the model applies."""
    embeddings, block = adapter.model.get_input_embeddings(), adapter.blocks[0]
    # A quarter of the vocabulary is a sufficient sample, and less of a large one.
    tokens = torch.arange(0, len(embeddings.weight), max(4, len(embeddings.weight) // 16_384))[:, None]

    def capture_input(batch: torch.Tensor) -> torch.Tensor:
        return capture_activations(adapter.model, batch, inputs=[block])[0][block]

    # A position embedding is the same in the clean and the corrupted run, so it is subtracted.
    with embeddings.register_forward_hook(lambda _module, _args, output: torch.zeros_like(output)):
        position_only = capture_input(tokens[:1])
    return float(torch.cat([capture_input(batch) - position_only for batch in split_windows(tokens, 4096)]).std())


def _locate_subject(encoder: TextEncoder, phrase: Phrase) -> tuple[Tokens, list[int]]:
    """The prompt's tokens, and the indices of the subject's among them."""
    [(tokens, last_index)] = encoder.locate_subjects([phrase])
    if len(tokens) > (limit := min(MAX_TOKENS, encoder.context_length)):
        raise UsageError(f"the prompt has {len(tokens):,} tokens: the limit for a trace is {limit:,}")
    offsets = encoder.tokenizer(phrase.text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    first_index = next(index for index, (_, end) in enumerate(offsets) if end > phrase.start)
    return tokens, list(range(len(encoder.prefix_tokens) + first_index, last_index + 1))


def _format_trace(result: Trace) -> Iterator[str]:
    answer = escape_text(result.answer)
    yield f"p({answer}) is {result.clean:.3g} clean and {result.corrupted:.3g} with the subject (*) corrupted."
    total_effect, shades = result.clean - result.corrupted, " .:-=+*#%@"
    rows = [("token", "layer", "p", f"{result.site} restored, from layer 0")]
    for token, row in zip(result.format_tokens(), result.restored, strict=True):
        effects = ((row - result.corrupted) / total_effect if total_effect > 0 else 0 * row).clip(0, 1)
        bar = "".join(shades[round(level)] for level in effects * (len(shades) - 1))
        best_layer = str(row.argmax()) if row.max() > result.corrupted else "-"
        rows.append((token, best_layer, f"{row.max():.3g}", f"|{bar}|"))
    yield from format_table(rows)
