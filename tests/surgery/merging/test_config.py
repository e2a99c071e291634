import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import ledger
from surgery.merging.chat_templates import resolve_chat_template
from surgery.merging.config import read_merge_config
from surgery.merging.methods.registry import METHODS
from surgery.merging.parameters import resolve_parameter

CONFIG = """\
models:
  - model: a
    parameters: &shared
      weight: 5e-1  # YAML 1.1 reads this as a string.
  - model: b
    parameters:
      <<: *shared
merge_method: linear
"""
ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def read_config(tmp_path, text):
    (tmp_path / "merge.yml").write_bytes(text.encode())
    return read_merge_config(tmp_path / "merge.yml")[0]


@pytest.mark.parametrize("text", ["\ufeff" + CONFIG.replace("\n", "\r\n"), f"---\n{CONFIG}\n\n---\n"], ids=range(2))
def test_saved_variants_give_the_same_config(tmp_path, text):
    config = read_config(tmp_path, text)
    assert config == read_config(tmp_path, CONFIG)
    assert METHODS["linear"].parse_scope(config.models[1].parameters)["weight"][0].values == [0.5]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (CONFIG + "modules: {}", "`modules`"),
        (CONFIG + "tokenizer: {sorce: union}", "`sorce`"),
        (CONFIG.replace("model: b", "model: {model: b, override_architecture: X}"), "`override_architecture`"),
        (
            "merge_method: linear\nslices: [{sources: [{model: a, layer_range: [0, 1]}], residual_weight: 1}]",
            "`residual_weight`",
        ),
        (CONFIG + "merge_method: ties", "line 9: `merge_method`"),
        (CONFIG + "tokenizer: {}\ntokenizer_source: base", "`tokenizer_source`"),
        ("merge_method: linear", "`models`"),
        (CONFIG + "---\n" + CONFIG, "2 YAML documents"),
        (CONFIG.replace("  - model: b", "\t- model: b"), "line 5"),
        (CONFIG + "dtype: !!python/name:os.getcwd", "python/name"),
        ("", "0 YAML documents"),
        ("a: " + "[" * 100_000, "32"),
        (ALIAS_BOMB, "200,000"),
        ("#" * 2**21, "1 MiB"),
    ],
    ids=range(14),
)
def test_invalid_config_is_refused_by_name(tmp_path, text, named):
    with pytest.raises(ledger.UsageError, match=named):
        read_config(tmp_path, text)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"densty": 0.5}, "`densty`"),
        ({"t": 0.5}, "`t`"),
        ({"normalize": True}, "`normalize`"),
        ({"weight": "0,5"}, "'0,5'"),
        ({"weight": float("nan")}, "nan"),
        ({"weight": None}, "None"),
        ({"weight": []}, "`weight`"),
        ({"density": -0.1}, "-0.1"),
        ({"weight": [{"filters": "mlp", "value": 1}]}, "`filters`"),
    ],
)
def test_invalid_parameter_of_a_model_is_refused_by_name(settings, named):
    with pytest.raises(ledger.UsageError, match=named):
        METHODS["ties"].parse_scope(settings, of_model=True)


def test_first_matching_filter_wins_and_gradients_interpolate():
    method = METHODS["slerp"]
    rules = [{"filter": "mlp", "value": [0, 1, 0.5]}, {"filter": "up_proj", "value": 9}]
    scopes = [method.parse_scope({"t": rules, "int8_mask": True}), method.parse_scope({"t": 0.2})]
    values = [resolve_parameter(method.parameters[0], scopes, "mlp.up_proj", quarter / 4) for quarter in range(5)]
    assert values == [0, 0.5, 1, 0.75, 0.5]
    assert resolve_parameter(method.parameters[0], scopes, "self_attn", 0) == 0.2
    with pytest.raises(ledger.UsageError, match=r"`t` .* self_attn"):
        resolve_parameter(method.parameters[0], scopes[:1], "self_attn", 0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("alpaca", "S\n\n### Instruction:\nU\n\n### Response:\nA\n\n### Instruction:\nV\n\n### Response:\n"),
        ("chatml", "{0}system\nS{1}{0}user\nU{1}{0}assistant\nA{1}{0}user\nV{1}{0}assistant\n"),
        ("exaone", "[|system|]S[|endofturn|]\n[|user|]U\n[|assistant|]A[|endofturn|]\n[|user|]V\n[|assistant|]"),
        ("llama3", "<s>{2}system{3}S{4}{2}user{3}U{4}{2}assistant{3}A{4}{2}user{3}V{4}{2}assistant{3}"),
        ("mistral", "<s> [INST] S\n\nU [/INST] A</s> [INST] V [/INST]"),
    ],
)
def test_named_chat_template_renders_its_format(name, expected):
    turns = zip(("system", "user", "assistant", "user"), "SUAV", strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    (text,), _ = render_jinja_template(
        [messages],
        chat_template=resolve_chat_template(name, []),
        add_generation_prompt=True,
        bos_token="<s>",
        eos_token="</s>",
    )
    markers = "<|im_start|>", "<|im_end|>\n", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"
    assert text == expected.format(*markers)


def test_auto_chat_template_is_the_most_common_one():
    files = [{"chat_template.jinja": b"{a}"}, {"chat_template.jinja": b"{b}\n"}, {}]
    assert resolve_chat_template("auto", [*files, {"tokenizer_config.json": b'{"chat_template": "{b}"}'}]) == "{b}"
    assert resolve_chat_template("auto", [{}]) is None
    with pytest.raises(ledger.UsageError, match="'chatlm'"):
        resolve_chat_template("chatlm", [])
