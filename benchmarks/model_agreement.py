"""Record how closely accelerated models follow the plain ones.

python benchmarks/model_agreement.py pretrained benchmarks/results/pretrained.json
python benchmarks/model_agreement.py curves benchmarks/results/curves.json

The first downloads five small models, and compares logits, gradients and generated text. The second
needs a GPU, and trains two models from scratch on the bytes of this project's source.
"""

import argparse
import copy
from pathlib import Path

import torch
import transformers as tf
from saving import save

import opkiln as ok

ROOT = Path(__file__).resolve().parents[1]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRETRAINED = {
    "distilbert/distilgpt2": tf.AutoModelForCausalLM,
    "distilbert/distilbert-base-uncased": tf.AutoModelForMaskedLM,
    "google-t5/t5-small": tf.AutoModelForSeq2SeqLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": tf.AutoModelForCausalLM,
    "microsoft/resnet-50": tf.AutoModelForImageClassification,
}
STEPS, BATCH, LENGTH = 200, 8, 1024
_SIZES = {"hidden_size": 768, "num_hidden_layers": 4, "num_attention_heads": 12, "vocab_size": 1027}
_SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
FROM_SCRATCH = {  # the class, its settings, and whether the loss is fused
    "GPT-2": (tf.GPT2LMHeadModel, _SIZES, False),
    "Llama": (tf.LlamaForCausalLM, {**_SIZES, "intermediate_size": 2048}, True),
}


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours - theirs).double().norm() / theirs.double().norm())


def taken(model: torch.nn.Module) -> list[str]:
    return sorted({each.op for each in ok.acceleration_report(model) if each.taken})


def compared(name: str) -> dict:
    plain = PRETRAINED[name].from_pretrained(name, dtype=torch.float32).to(DEVICE)
    models = (ok.accelerate(copy.deepcopy(plain)), plain)
    if plain.main_input_name == "pixel_values":
        batch = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([1, 2])}
    else:
        tokenizer = tf.AutoTokenizer.from_pretrained(name)
        text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
        tokens = tokenizer(text, return_tensors="pt").input_ids[0, :768].view(2, -1)
        batch = {"input_ids": tokens, "labels": tokens}
    logits, gradients, texts = [], [], []
    for model in models:
        result = model(**{key: value.to(DEVICE) for key, value in batch.items()})
        result.loss.backward()
        logits.append(result.logits.detach())
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        if model.can_generate():
            prompt = batch["input_ids"][:1, :48].to(DEVICE)
            texts.append(model.generate(prompt, max_new_tokens=32, do_sample=False).tolist())
    return {
        "model": name,
        "logits": distance(*logits),
        "gradients": distance(*gradients),
        "is_same_text": texts[0] == texts[1] if texts else None,
        "taken": taken(models[0]),
    }


def losses(model: torch.nn.Module, text: torch.Tensor, dropout_seed: int) -> list[float]:
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True), []
    order = torch.Generator().manual_seed(0)
    starts = torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1), generator=order)
    torch.manual_seed(dropout_seed)
    for tokens in text[starts + torch.arange(LENGTH)].to(DEVICE):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found).tolist()


def curves(name: str) -> dict:
    """The plain model runs twice, to show how far dropout and rounding alone move a curve."""
    kind, settings, is_fused = FROM_SCRATCH[name]
    source = b"".join(each.read_bytes() for each in sorted(ROOT.glob("src/opkiln/**/*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).long()
    torch.manual_seed(0)
    plain = kind(kind.config_class(**settings)).to(DEVICE)
    again, accelerated = copy.deepcopy(plain), copy.deepcopy(plain)
    return {
        "model": name,
        "plain": losses(plain, text, 1),
        "plain_again": losses(again, text, 2),
        "accelerated": losses(ok.accelerate(accelerated, fused_loss=is_fused), text, 1),
        "taken": taken(accelerated),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["pretrained", "curves"])
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    rows = map(compared, PRETRAINED) if options.part == "pretrained" else map(curves, FROM_SCRATCH)
    save(options.file, DEVICE, results=list(rows))
