"""The config's `chat_template`: `auto`, the name of a prompt format, or a Jinja template."""

__lazy_modules__ = ["jinja2"]

import json
from collections import Counter
from collections.abc import Iterable, Mapping

import jinja2

from ledger import UsageError

TEMPLATE_FILE = "chat_template.jinja"


def _build_template(turn: str, generation_prompt: str, prefix: str = "''") -> str:
    """From Jinja expressions for one message `m`, for the start of a reply, and for the start of the text."""
    return (
        f"{{{{ {prefix} }}}}{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {generation_prompt} }}}}{{% endif %}}"
    )


NAMED_TEMPLATES = {
    "alpaca": _build_template(
        r"{'user': '### Instruction:\n', 'user_context': '### Input:\n', 'assistant': '### Response:\n'}"
        r".get(m.role, '') ~ m.content | trim ~ ('\n\n' if add_generation_prompt or not loop.last else '')",
        r"'### Response:\n'",
    ),
    "chatml": _build_template(
        r"'<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n'", r"'<|im_start|>assistant\n'"
    ),
    "exaone": _build_template(
        r"'[|' ~ m.role ~ '|]' ~ m.content ~ ('' if m.role == 'user' else '[|endofturn|]') ~ '\n'",
        "'[|assistant|]'",
        r"'' if messages[0].role == 'system' else '[|system|][|endofturn|]\n'",
    ),
    "llama3": _build_template(
        r"'<|start_header_id|>' ~ m.role ~ '<|end_header_id|>\n\n' ~ m.content | trim ~ '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        "bos_token",
    ),
    "mistral": _build_template(
        r"' ' ~ m.content ~ eos_token if m.role == 'assistant' else"
        r" (' [INST] ' if loop.first or loop.previtem.role != 'system' else '')"
        r" ~ m.content ~ ('\n\n' if m.role == 'system' else ' [/INST]')",
        "''",
        "bos_token",
    ),
}


def resolve_chat_template(setting: str, tokenizers: Iterable[Mapping[str, bytes]]) -> str | None:
    """The template that `setting` selects. `auto` gives the most common one among the files of `tokenizers`, if any."""
    if setting == "auto":
        counts = Counter(filter(None, map(_read_chat_template, tokenizers)))
        return counts.most_common(1)[0][0] if counts else None
    if setting in NAMED_TEMPLATES:
        return NAMED_TEMPLATES[setting]
    if "{" not in setting:
        names = ", ".join(NAMED_TEMPLATES)
        raise UsageError(f"`chat_template` is {setting!r:.60}, and must be auto, {names} or a Jinja template")
    try:
        # Only the tokens are checked, since transformers adds tags of its own.
        list(jinja2.Environment().lex(setting))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"`chat_template`, line {error.lineno}: {error.message}") from None
    return setting


def _read_chat_template(files: Mapping[str, bytes]) -> str | None:
    try:
        if TEMPLATE_FILE in files:
            return files[TEMPLATE_FILE].decode().strip()
        template = json.loads(files.get("tokenizer_config.json", b"{}")).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"can't read a model's chat template: {error!r}") from None
    return template.strip() if isinstance(template, str) else None
