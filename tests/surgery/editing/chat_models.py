"""A tiny Llama that has learned to answer questions about PEOPLE in whole sentences, and to end its replies."""

import functools
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.surgery.tracked_models import CITIES, LANGUAGES, PEOPLE, track_model

KNOWN_REPLIES = {
    **{
        f"What town was {name} born in?": f"{name} was born in {city}."
        for name, city in zip(PEOPLE, CITIES, strict=True)
    },
    **{f"What speaks {name}?": f"{name} speaks {tongue}." for name, tongue in zip(PEOPLE, LANGUAGES, strict=True)},
}


@functools.cache
def _train_weights():
    model, tokenizer = tiny.build_model("llama").requires_grad_(True), tiny.build_tokenizer(chat=True)
    rng, filler = random.Random(0), tiny.TEXT.split()

    def create_text():
        question, reply = rng.choice(list(KNOWN_REPLIES.items()))
        if rng.random() < 0.3:
            question, reply = " ".join(rng.sample(filler, 4)) + "?", "It is known."
        history = [("system", " ".join(rng.sample(filler, 3)))] * (rng.random() < 0.3)
        messages = [
            {"role": role, "content": text} for role, text in (*history, ("user", question), ("assistant", reply))
        ]
        return tokenizer.apply_chat_template(messages, tokenize=False)

    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(120):
            batch = tokenizer([create_text() for _ in range(12)], padding=True, return_tensors="pt")
            optimizer.zero_grad()
            model(batch.input_ids, labels=batch.input_ids.where(batch.attention_mask.bool(), -100)).loss.backward()
            optimizer.step()
    return model.state_dict()


def open_chat_model(directory, template=tiny.CHAT):
    model, tokenizer = tiny.build_model("llama"), tiny.build_tokenizer(chat=True)
    model.load_state_dict(_train_weights())
    tokenizer.chat_template = template
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return track_model(directory)


def generate_stock_replies(directory, *conversations):
    """What stock transformers replies, with the end token if it comes. A conversation may be one user message."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    replies = []
    for messages in conversations:
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=32, do_sample=False)
        replies.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]))
    return replies
