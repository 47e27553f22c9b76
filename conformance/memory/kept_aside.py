"""Workloads that the model of memory was not tuned on. Move one to `workloads` before you learn from it."""

import copy
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn, optim
from torch.utils.checkpoint import checkpoint_sequential

from conformance.memory.workloads import BFLOAT, HALF, build, fine_tune, generate
from torchstray.selfcheck.memory_models import Decoder, DecoderConfig, add_adapters
from torchstray.selfcheck.memory_workloads import token_batch, train

WIDE = {"num_hidden_layers": 3, "hidden_size": 1280, "num_attention_heads": 10}
GATED = WIDE | {"intermediate_size": 3456, "num_key_value_heads": 2, "vocab_size": 48_000}


def mlp(*sizes, activation=nn.GELU):
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).cuda()


def zeros(*shape):
    return torch.zeros(shape, device="cuda")


def vision_transformer(**training):
    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True, norm_first=True)
        model = nn.Sequential(
            nn.Linear(768, 768), *(copy.deepcopy(layer) for _ in range(6)), nn.Linear(768, 1000)
        )
    patches, labels = zeros(96, 197, 768), token_batch(96, 1)[:, 0]
    train(model, lambda: F.cross_entropy(model(patches).mean(1), labels, label_smoothing=0.1), **training)


def distillation():
    with torch.device("cuda"):
        teacher, student = (
            Decoder(DecoderConfig(layers=6)).eval(),
            Decoder(DecoderConfig(width=512, heads=8, key_heads=8)),
        )
    tokens = token_batch(12, 640)

    def loss_of():
        with torch.no_grad():
            target = teacher(tokens).div(2).softmax(-1)
        return F.kl_div(student(tokens).div(2).log_softmax(-1), target, reduction="batchmean")

    train(student, loss_of, autocast=BFLOAT, optimizer=partial(optim.Adam, fused=True))


def preferences():
    with torch.device("cuda"):
        policy = Decoder(
            DecoderConfig(width=768, heads=6, key_heads=2, dropout=0, norm=nn.RMSNorm)
        ).bfloat16()
    reference, tokens = copy.deepcopy(policy).requires_grad_(False), token_batch(8, 1536)

    def likelihood(model):
        return model(tokens).float().log_softmax(-1).gather(-1, tokens[..., None]).sum((1, 2))

    def loss_of():
        chosen, rejected = (likelihood(policy) - likelihood(reference)).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    train(policy, loss_of, optimizer=optim.RMSprop, clip=True)


def autoencoder():
    encoder, decoder, x = mlp(12_288, 4096, 1024), mlp(512, 4096, 12_288), zeros(6000, 12_288)

    def loss_of():
        mean, log_variance = encoder(x).chunk(2, -1)
        decoded = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        return F.l1_loss(decoded.sigmoid(), x) + (mean**2 + log_variance.exp() - log_variance).mean()

    train(nn.ModuleList([encoder, decoder]), loss_of, optimizer=partial(optim.Adam, amsgrad=True))


def checkpointed_mlp():
    model, x = mlp(*[3072] * 13, activation=nn.SiLU), zeros(30_000, 3072)
    forward = partial(checkpoint_sequential, model, 4, x, use_reentrant=False)
    optimizer = partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True)
    train(model, lambda: F.mse_loss(forward().float(), x), optimizer=optimizer, autocast=HALF)


def cross_attention():
    with torch.device("cuda"):
        layers = nn.ModuleList(nn.MultiheadAttention(640, 8, 0.1, batch_first=True) for _ in range(4))
    latents, context = zeros(24, 384, 640), zeros(24, 1500, 640)

    def loss_of():
        x = latents
        for layer in layers:
            x = x + layer(x, context, context)[0]
        return x.abs().mean()

    train(layers, loss_of, optimizer=partial(optim.Adamax, foreach=False))


def embeddings():
    with torch.device("cuda"):
        model = Decoder(DecoderConfig(width=1280, heads=20, key_heads=20, has_mask=True)).half().eval()
    with torch.inference_mode():
        return [model(token_batch(24, length)).amax(1) for length in (300, 900, 500)]


def adapted(*names):
    return partial(add_adapters, names=names)


def model(model_class, dtype=torch.float32, attention="sdpa", **config):
    return partial(build, model_class, dtype, attention, **config)


mistral = model(hf.MistralForCausalLM, BFLOAT, sliding_window=None, **GATED)
qwen3 = model(hf.Qwen3ForCausalLM, **GATED)
phi = model(hf.PhiForCausalLM, HALF, intermediate_size=5120, **WIDE)
bloom = model(
    hf.BloomForCausalLM, attention="eager", n_layer=3, hidden_size=1024, n_head=16, vocab_size=60_000
)
electra = model(hf.ElectraForMaskedLM, num_hidden_layers=8)
SEQ2SEQ = {"num_layers": 3, "num_decoder_layers": 3, "vocab_size": 64_000}

ON_AN_A100 = {
    "Mistral": partial(fine_tune, mistral, (3, 3000), clip=True),
    "Mistral, generation": partial(generate, mistral),
    "Qwen3, autocast, accumulated": partial(fine_tune, qwen3, (4, 768), autocast=BFLOAT, accumulate=3),
    "Qwen3, LoRA": partial(fine_tune, qwen3, (6, 1024), adapted("k_proj", "up_proj"), autocast=HALF),
    "Phi, SGD": partial(fine_tune, phi, (5, 1200), optimizer=partial(optim.SGD, momentum=0.9)),
    "Phi, generation": partial(generate, phi),
    "BLOOM": partial(fine_tune, bloom, (4, 800), optimizer=partial(optim.AdamW, foreach=False)),
    "GPT-J": partial(fine_tune, model(hf.GPTJForCausalLM, BFLOAT, "eager", n_layer=3, n_embd=2048)),
    "OLMo 2": partial(fine_tune, model(hf.Olmo2ForCausalLM, **GATED), (2, 2048), optimizer=optim.NAdam),
    "StableLM, frozen embeddings": partial(
        fine_tune,
        model(hf.StableLmForCausalLM, BFLOAT, **GATED),
        (10, 700),
        lambda whole: whole.get_input_embeddings().requires_grad_(False),
    ),
    "ELECTRA": partial(fine_tune, electra, (64, 256), optimizer=optim.Adagrad),
    "DistilBERT, autocast": partial(fine_tune, model(hf.DistilBertForMaskedLM), (48, 384), autocast=BFLOAT),
    "ALBERT, eager attention": partial(
        fine_tune, model(hf.AlbertForMaskedLM, attention="eager", num_hidden_layers=4), (8, 320)
    ),
    "mT5": partial(
        fine_tune,
        model(hf.MT5ForConditionalGeneration, attention="eager", **SEQ2SEQ),
        (12, 400),
        autocast=BFLOAT,
    ),
    "vision transformer": partial(vision_transformer, autocast=BFLOAT, clip=True),
    "distillation": distillation,
    "preferences": preferences,
    "autoencoder": autoencoder,
    "checkpointed MLP": checkpointed_mlp,
    "cross attention": cross_attention,
    "embeddings": embeddings,
}
KEPT_ASIDE = [
    *((name, workload, "A100") for name, workload in ON_AN_A100.items()),
    ("vision transformer, on a T4", partial(vision_transformer, autocast=HALF), "T4"),
    ("Phi, generation, on a T4", ON_AN_A100["Phi, generation"], "T4"),
    ("Mistral, RAdam", partial(fine_tune, mistral, (8, 1024), optimizer=optim.RAdam), "A100-40GB"),
]
"""Each with its name and its card."""
