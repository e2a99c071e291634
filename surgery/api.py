"""`surgery.open`, and the tracked model that it returns."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import ledger
from ledger import Revision, StrPath, UsageError
from surgery.data.facts import Case, Control, Fact
from surgery.data.tokenization import Messages, TextEncoder
from surgery.editing.context import EditContext
from surgery.editing.editor import Editor
from surgery.editing.gate.answers import check_facts
from surgery.editing.results import EditResult
from surgery.editing.settings import Gate, Settings
from surgery.evaluation.generation import generate_text
from surgery.evaluation.scores import Scores, compute_scores, predict_neighbour_tokens
from surgery.models.language_model import VersionedLanguageModel
from surgery.runtime.acceleration import use_fast_kernels
from surgery.runtime.devices import Device
from surgery.runtime.modes import freeze_model


class InstalledFact(NamedTuple):
    """A fact, the number of the record that installed it, and whether greedy decoding still gives its target."""

    fact: Fact
    record: int
    holds: bool


def open(folder: StrPath = ".", rev: Revision = None, device: Device = None) -> "TrackedModel":
    """Verify a tracked directory against its history, and load its model.

    Args:
        folder: The tracked directory.
        rev: A record number, digest prefix or tag. The model then stays at that revision, read-only.
        device: A torch device, an accelerate strategy such as "auto", or devices by module name. By default CUDA if it
            is available, and otherwise the CPU.

    Raises:
        IntegrityError: The files aren't those of the signed history.
        Unsupported: The checkpoint is quantised or is an adapter, or `device` would offload weights.
        UsageError: `folder` isn't tracked, or transformers can't load it.
    """
    return TrackedModel(ledger.open(folder), rev, device)


class TrackedModel(VersionedLanguageModel):
    """A language model in memory that follows its ledger's head, whoever moves it.

    Changes that you make to the weights of `model` stay until `commit` records them or `sync` discards them. `ask` uses
    them. The methods whose results belong to a revision raise `UncommittedChanges` while there are any.
    """

    _editor: Editor | None = None

    def ask(self, prompt: str | Messages, tokens: int = 12, chat: bool = False) -> str:
        """Generate text by greedy decoding.

        Args:
            prompt: A text to continue, or a list of messages with `role` and `content` to reply to.
            tokens: The maximum number of tokens to generate.
            chat: Reply to a text `prompt` as a user's message, through the chat template.

        Returns:
            The generated text, without the prompt.

        Raises:
            UsageError: `prompt` is empty, malformed or too long, or it needs a chat template that the model lacks.
        """
        adapter = self.adapter
        encoder = TextEncoder(self._loaded.tokenizer, adapter.context_length)
        with use_fast_kernels(adapter.model):
            return generate_text(adapter.model, encoder, prompt, tokens, chat)

    def edit(
        self,
        facts: Fact | Iterable[Fact],
        *,
        controls: Iterable[Control] = (),
        gate: Gate | None = None,
        message: str | None = None,
        dry_run: bool = False,
        shadow: bool = False,
        skip_invalid: bool = False,
        **settings: Any,
    ) -> EditResult:
        """Install facts in the weights, as one record.

        Args:
            facts: What to install.
            controls: Prompts whose answers must not change.
            gate: The limits that the rounded weights must meet. By default `Gate()`.
            message: The record's message, which is public.
            dry_run: Write no record, and return the verdict whether or not it passes.
            shadow: Record the digests that the edit would give, and apply nothing.
            skip_invalid: Leave out, with a warning, facts that contradict each other or that the model can't encode.
            **settings: The fields of `Settings`.

        Returns:
            The record, the installed facts and the gate's verdict.

        Raises:
            GateRefused: The rounded weights miss a limit of `gate`. Nothing was changed.
            InvalidRows: Some facts are invalid and `skip_invalid` is false, or all are.
            UncommittedChanges: The weights were changed in memory.
            Unsupported: The editors can't handle this architecture or dtype.
        """
        fact_list, control_list = _to_list(facts, Fact), _to_list(controls, Control)
        if dry_run and shadow:
            raise UsageError("a dry run records nothing and a shadow records its digests: choose one")
        with self._use_editor(writes=not dry_run) as editor:
            return editor.edit(
                fact_list, control_list, Settings(**settings), gate or Gate(), message, dry_run, shadow, skip_invalid
            )

    def retract(
        self,
        facts: Fact | str | Iterable[Fact | str],
        *,
        controls: Iterable[Control] = (),
        gate: Gate | None = None,
        message: str | None = None,
        dry_run: bool = False,
        **settings: Any,
    ) -> EditResult:
        """Remove installed facts, given as `Fact` or by prompt, by cancelling the edits' update at their keys.

        The other arguments, the result and the exceptions are those of `edit`. `UsageError` is also raised if a prompt
        matches no installed fact or several.
        """
        items = [facts] if isinstance(facts, Fact | str) else facts
        prompts = [item.prompt if isinstance(item, Fact) else item for item in items]
        control_list = _to_list(controls, Control)
        with self._use_editor(writes=not dry_run) as editor:
            return editor.retract(prompts, control_list, Settings(**settings), gate or Gate(), message, dry_run)

    def facts(self) -> list[InstalledFact]:
        """List the facts that the ledger says are installed, oldest first, and test whether each still holds.

        Raises:
            UncommittedChanges: The weights were changed in memory.
        """
        with self._use_editor() as editor:
            entries = editor.read_facts().facts
            flags = [status.holds for status in check_facts(editor.context, [entry.fact for entry in entries])]
        return [InstalledFact(entry.fact, entry.record, holds) for entry, holds in zip(entries, flags, strict=True)]

    def evaluate(self, cases: Iterable[Case | Fact], base: Revision = None) -> Scores:
        """Score the model by greedy decoding.

        Args:
            cases: Facts, or the result of `read_cases`, which has their scoring prompts.
            base: The revision that locality is measured against. By default the anchor.

        Raises:
            UncommittedChanges: The weights were changed in memory.
        """
        case_list = [Case(case) if isinstance(case, Fact) else case for case in cases]
        with self._use_editor() as editor:
            current_record, base_record = (
                self.record,
                editor.find_anchor() if base is None else self.ledger.record(base),
            )
            base_tokens: list[int] = []
            if any(case.neighbours for case in case_list):
                try:
                    self._loaded.move_to(base_record)
                    context = self._get_editor().context
                    base_tokens = predict_neighbour_tokens(context.exact, context.encoder, case_list)
                finally:
                    self._loaded.move_to(current_record)
            context = self._get_editor().context
            return compute_scores(context.exact, context.encoder, case_list, base_tokens)

    @contextmanager
    def _use_editor(self, *, writes: bool = False) -> Iterator[Editor]:
        if writes:
            self.require_writable()
        self.require_committed()
        with torch.inference_mode(False), freeze_model(self._loaded.model):
            yield self._get_editor()

    def _get_editor(self) -> Editor:
        if self._editor is None or self._editor.context.adapter is not self._loaded.adapter:
            self._editor = Editor(EditContext(self._loaded, self.group))
        return self._editor


def _to_list[T](items: T | Iterable[T], item_type: type[T]) -> list[T]:
    values: list[Any] = list(items) if isinstance(items, Iterable) else [items]
    if wrong_types := [type(value).__name__ for value in values if not isinstance(value, item_type)]:
        raise UsageError(f"expected surgery.{item_type.__name__} values, not {wrong_types[0]}")
    return values
