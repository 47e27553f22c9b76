"""transformers' Trainer with accumulation and a best model, and a long generation afterwards."""

import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_003

    def __getitem__(self, index):
        tokens = torch.randint(50_000, (256,))
        return {"input_ids": tokens, "labels": tokens}


model = AutoModelForCausalLM.from_config(GPT2Config())
arguments = TrainingArguments(
    "out",
    gradient_accumulation_steps=16,
    num_train_epochs=10,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    load_best_model_at_end=True,
    bf16=True,
)
Trainer(model, arguments, train_dataset=Texts(), eval_dataset=Texts()).train()
prompt = torch.tensor([[5, 6, 7]], device=model.device)
text = model.eval().generate(prompt, max_new_tokens=1000, min_new_tokens=1000, do_sample=True)
print(text.numpy())  # mend: print(text.cpu().numpy())
print("job finished")
