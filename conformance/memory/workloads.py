"""The workloads that the model of memory was tuned on: those of `selfcheck`, and some from transformers."""

from functools import partial

import torch
import transformers
from torch import optim
from transformers import (
    BertForMaskedLM,
    Gemma2ForCausalLM,
    GPT2LMHeadModel,
    GPTNeoXForCausalLM,
    LlamaForCausalLM,
    Qwen2ForCausalLM,
    RobertaForMaskedLM,
    T5ForConditionalGeneration,
)

from torchstray.selfcheck.memory_models import add_adapters
from torchstray.selfcheck.memory_workloads import WORKLOADS, token_batch, train

transformers.logging.set_verbosity_error()

BFLOAT, HALF = torch.bfloat16, torch.float16
SMALL = {"num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 2816}


def build(model_class, dtype=torch.float32, attention="sdpa", **config):
    with torch.device("cuda"):
        return model_class(model_class.config_class(attn_implementation=attention, **config)).to(dtype)


def fine_tune(make_model, shape=(8, 512), prepare=None, inputs=None, **training):
    model, tokens = make_model(), token_batch(*shape)
    if prepare:
        prepare(model)
    train(model, lambda: model(input_ids=tokens, labels=tokens, **inputs or {}).loss, **training)


def generate(make_model):
    model, tokens, cache = make_model().eval(), token_batch(8, 2048), None
    with torch.no_grad():
        for _ in range(4):
            output = model(input_ids=tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values


llama = partial(build, LlamaForCausalLM, num_key_value_heads=4, **SMALL)
qwen = partial(build, Qwen2ForCausalLM, BFLOAT, num_key_value_heads=2, **SMALL)
gemma = partial(build, Gemma2ForCausalLM, BFLOAT, "eager", vocab_size=64_000, **SMALL)
gpt2 = partial(build, GPT2LMHeadModel, n_layer=4, pad_token_id=None)
bert = partial(build, BertForMaskedLM, num_hidden_layers=4)
roberta = partial(build, RobertaForMaskedLM, num_hidden_layers=4, max_position_embeddings=520)
t5 = partial(build, T5ForConditionalGeneration, attention="eager", num_layers=3, decoder_start_token_id=0)
neox = partial(build, GPTNeoXForCausalLM, HALF, **SMALL)

FROM_TRANSFORMERS = {
    "Llama, autocast": partial(fine_tune, llama, autocast=BFLOAT, clip=True),
    "GPT-2": partial(fine_tune, gpt2),
    "Llama, LoRA": partial(
        fine_tune, partial(llama, BFLOAT), (2, 4096), partial(add_adapters, names=("q_proj", "v_proj"))
    ),
    "Qwen2, checkpointed": partial(
        fine_tune,
        qwen,
        (2, 2048),
        Qwen2ForCausalLM.gradient_checkpointing_enable,
        # Without a mask for each kind of layer, it reads the positions to look for packed sequences.
        {"attention_mask": {"full_attention": None}},
    ),
    "BERT, autocast": partial(fine_tune, bert, (32, 512), autocast=HALF),
    "Gemma 2, eager attention": partial(fine_tune, gemma, (4, 1024)),
    "T5": partial(fine_tune, t5, (16, 256)),
    "Llama, generation": partial(generate, partial(llama, HALF)),
    "GPT-NeoX, fused AdamW": partial(fine_tune, neox, optimizer=partial(optim.AdamW, fused=True)),
    "GPT-2, eager attention": partial(fine_tune, partial(gpt2, attention="eager"), autocast=BFLOAT),
    "Qwen2, generation": partial(generate, qwen),
    "RoBERTa": partial(fine_tune, roberta, (16, 512)),
}
# A T4 has no flash attention, and none but the math kernel for bfloat16.
ON_A_T4 = ("gpt, autocast bfloat16", "BERT, autocast", "llama, bfloat16")

_NAMED = WORKLOADS | FROM_TRANSFORMERS
TUNED_ON = [
    *((name, workload, "A100") for name, workload in _NAMED.items()),
    *((f"{name}, on a T4", _NAMED[name], "T4") for name in ON_A_T4),
]
"""Each with its name and its card."""
