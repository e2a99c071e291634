import pytest
import torch

import ledger
import surgery
from tests import tiny


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    directory = tiny.save_checkpoint(tmp_path_factory.mktemp("chat"), tokenizer=tiny.build_tokenizer(chat=True))
    return surgery.open(ledger.init(directory).folder)


def test_a_list_of_messages_gets_the_reply_of_stock_transformers(chat_model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is Rome?"}]
    inputs = chat_model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = tiny.build_model().generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert chat_model.ask(messages, 5) == chat_model.tokenizer.decode(output, skip_special_tokens=True)
    assert chat_model.ask(messages[1:]) == chat_model.ask("Where is Rome?", chat=True)


@pytest.mark.parametrize("prompt", [" ", [], ["Rome"], [{"role": "user"}], {"role": "user"}, None, torch.ones(2)])
def test_a_malformed_prompt_is_a_usage_error(chat_model, prompt):
    with pytest.raises(ledger.UsageError, match="prompt must be"):
        chat_model.ask(prompt)
