"""Llama 2 70B, sharded with FSDP2 over the ranks that torchrun starts."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, LENGTH = 100_000, 4096
SIZES = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80}
config = LlamaConfig(**SIZES, num_attention_heads=64, num_key_value_heads=8, use_cache=False)

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
with torch.device("meta"):
    model = LlamaForCausalLM(config)
model.gradient_checkpointing_enable()
for module in (*model.model.layers, model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
model.to_empty(device="cuda")
model.model.rotary_emb = type(model.model.rotary_emb)(config).cuda()
for weight in model.parameters():
    torch.nn.init.normal_(weight, std=0.02)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

for step in range(1, STEPS + 1):
    tokens = torch.randint(config.vocab_size, (1, LENGTH), device="cuda")
    model(tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 1000 == 0:
        checkpoint.save(model.state_dict(), checkpoint_id=Path("checkpoints", str(step)))
dist.destroy_process_group()
