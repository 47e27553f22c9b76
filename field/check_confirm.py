"""Show on the simulated GPU the bugs that `check` found in three libraries.

Each function uses a library as its documentation does. It must pass on the CPU and fail on the device.
"""

import sys
import warnings

import gpytorch
import torch
import transformers
from torchmetrics.classification import BinaryFairness
from torchmetrics.functional.audio import nisqa
from transformers.models.clvp import modeling_clvp
from transformers.models.fnet import modeling_fnet
from transformers.models.mimi import modeling_mimi
from transformers.models.oneformer import modeling_oneformer
from transformers.models.seamless_m4t import modeling_seamless_m4t
from transformers.models.trocr import modeling_trocr
from transformers.models.wav2vec2_bert import modeling_wav2vec2_bert
from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer

import torchstray


def after_a_call(module, x, device, method="forward"):
    """Call, move, call again, and use the result on the device."""
    getattr(module, method)(x)
    return getattr(module.to(device), method)(x.to(device)) + torch.ones(1, device=device)


def rotary(make, config):
    return lambda device: after_a_call(make(config()), torch.ones(1, 3, 4), device)


def mimi_codebook(device):
    codebook = modeling_mimi.MimiEuclideanCodebook(transformers.MimiConfig(codebook_size=4, codebook_dim=2))
    after_a_call(codebook, torch.ones(3, 2), device, "encode")


def trocr_positions(device):
    positions = modeling_trocr.TrOCRSinusoidalPositionalEmbedding(16, 4, padding_idx=1).to(device)
    positions(torch.full((1, 3), 2, device=device))


def fnet_matrices(device):
    config = transformers.FNetConfig(
        use_tpu_fourier_optimizations=True, hidden_size=4, tpu_short_seq_length=4
    )
    modeling_fnet.FNetBasicFourierTransform(config).to(device)(torch.ones(1, 4, 4, device=device))


def oneformer_projections(device):
    config = transformers.OneFormerConfig(enforce_input_proj=True, decoder_layers=2, dim_feedforward=8)
    module = modeling_oneformer.OneFormerTransformerModule(4, config).to(device)
    module.input_projections[0](torch.ones(1, 4, 2, 2, device=device))


def horseshoe_sample(device):
    gpytorch.priors.HorseshoePrior(torch.ones(2)).to(device).rsample()


def variational_prior(device):
    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            belief = gpytorch.variational.CholeskyVariationalDistribution(2)
            super().__init__(gpytorch.variational.VariationalStrategy(self, torch.rand(2, 1), belief))

    strategy = Model().variational_strategy
    prior = strategy.prior_distribution
    assert prior.mean.device.type == "cpu"
    return strategy.to(device).prior_distribution.mean + torch.ones(2, device=device)


def inducing_point_kernel(device):
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    kernel = gpytorch.kernels.InducingPointKernel(gpytorch.kernels.RBFKernel(), torch.rand(2, 1), likelihood)
    x = torch.rand(3, 1)
    kernel.eval()(x).to_dense()
    kernel.to(device)(x.to(device)).to_dense()


def fairness_without_targets(device):
    metric = BinaryFairness(2, task="demographic_parity", validate_args=False).to(device)
    metric.update(torch.rand(4, device=device), None, torch.tensor([0, 1, 0, 1], device=device))


def nisqa_pooling(device):
    pool = nisqa._PoolAttFF({"td_sa_d_model": 4, "pool_att_h": 4, "pool_att_dropout": 0.0}).to(device)
    pool(torch.ones(1, 3, 4, device=device), torch.tensor([2], device=device))


BUGS = {
    "ClvpRotaryPositionalEmbedding": rotary(
        modeling_clvp.ClvpRotaryPositionalEmbedding, transformers.ClvpEncoderConfig
    ),
    "SeamlessM4TConformerRotaryEmbedding": rotary(
        modeling_seamless_m4t.SeamlessM4TConformerRotaryEmbedding, transformers.SeamlessM4TConfig
    ),
    "Wav2Vec2BertRotaryEmbedding": rotary(
        modeling_wav2vec2_bert.Wav2Vec2BertRotaryEmbedding, transformers.Wav2Vec2BertConfig
    ),
    "Wav2Vec2ConformerRotaryEmbedding": rotary(
        modeling_wav2vec2_conformer.Wav2Vec2ConformerRotaryEmbedding, transformers.Wav2Vec2ConformerConfig
    ),
    "MimiEuclideanCodebook": mimi_codebook,
    "TrOCRSinusoidalPositionalEmbedding": trocr_positions,
    "FNetBasicFourierTransform": fnet_matrices,
    "OneFormerTransformerModule": oneformer_projections,
    "HorseshoePrior": horseshoe_sample,
    "VariationalStrategy": variational_prior,
    "InducingPointKernel": inducing_point_kernel,
    "BinaryFairness": fairness_without_targets,
    "_PoolAttFF": nisqa_pooling,
}


def failure_on_the_device(bug):
    bug("cpu")
    try:
        with torchstray.simulate("cuda"):
            bug("cuda")
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def main():
    warnings.simplefilter("ignore")
    failures = {name: failure_on_the_device(bug) for name, bug in BUGS.items()}
    for name, failure in failures.items():
        print(f"{name}: {failure or 'DOES NOT FAIL'}")
    return int(None in failures.values())


if __name__ == "__main__":
    sys.exit(main())
