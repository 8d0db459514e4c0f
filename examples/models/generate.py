"""Answer a question with a small language model, before and after `ok.accelerate`.

Usage: python generate.py [QUESTION]. It needs `transformers`.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opkiln as ok

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
chat = [{"role": "user", "content": " ".join(sys.argv[1:]) or "What is a GPU?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def answer() -> str:
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


print("plain:", repr(answer()))
ok.accelerate(model)
print("accelerated:", repr(answer()))
print("taken:", sorted({each.op for each in ok.acceleration_report(model) if each.taken}))
