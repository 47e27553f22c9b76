"""What torch's functions, methods and layers do, as far as devices go."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SIZED_FACTORIES = _words("zeros ones empty rand randn")
"""Their positional arguments are the shape."""
FACTORY_DIMS = {
    **dict.fromkeys(_words("arange range linspace logspace randperm fftfreq rfftfreq"), 1),
    **dict.fromkeys(_words("hann_window hamming_window blackman_window bartlett_window kaiser_window"), 1),
    **dict.fromkeys(_words("eye tril_indices triu_indices"), 2),
    "scalar_tensor": 0,
    "generate_square_subsequent_mask": 2,
}
SHAPE_POSITIONS = {"full": 0, "empty_strided": 0, "randint": -1, "normal": 2, "sparse_coo_tensor": 2}
CONVERTERS = _words("tensor as_tensor asarray")
LEGACY_CONSTRUCTORS = _words(
    "Tensor FloatTensor DoubleTensor HalfTensor LongTensor IntTensor ShortTensor ByteTensor BoolTensor"
)
FACTORIES = (
    SIZED_FACTORIES
    | CONVERTERS
    | LEGACY_CONSTRUCTORS
    | {*FACTORY_DIMS, *SHAPE_POSITIONS, "from_numpy", "frombuffer"}
)

TENSOR_FUNCTION = re.compile(
    r"torch\.(?:(?:nn\.functional|nn\.init|nn\.utils\.rnn|linalg|fft|special|sparse|signal\.windows"
    r"|distributions(?:\.kl)?)\.)?"
    r"(?!is_|get_|set_|can_|use_|sym_|calculate_|\w+_(?:grad|types?|shapes|mode)$|\w*seed$"
    r"|(?:[fi]info|save|load|compile|vmap|autocast|numel|equal|allclose|typename)$)[a-z]\w*"
)
HOST_ARGUMENTS = _words(
    "pack_padded_sequence pad_packed_sequence tensor_split split split_with_sizes ctc_loss copy_"
    " view reshape expand repeat view_as reshape_as expand_as narrow roll pad interpolate unflatten resize_"
    " new_tensor new_zeros new_ones new_empty new_full new fill_ topk chunk permute transpose"
    " multinomial multi_head_attention_forward sort triu tril one_hot select index_put index_put_"
)
"""Only the first operand's device matters: the rest are sizes, are copied, or must be on the CPU."""
NEED_TENSORS = _words(
    "matmul mm bmm mv einsum cat concat stack linear bilinear conv1d conv2d conv3d conv_transpose1d"
    " conv_transpose2d conv_transpose3d embedding index_select gather spmm addmm cdist outer dot"
    " grid_sample"
)
"""Every operand that is not a number by its position is a tensor of at least one dimension."""
REFUSE_MIXED_DEVICES = NEED_TENSORS | _words(
    "add sub subtract mul multiply div divide true_divide floor_divide pow remainder fmod atan2 hypot xlogy"
    " logaddexp maximum minimum max min eq ne gt ge lt le logical_and logical_or logical_xor where lerp"
    " addcmul addcdiv clamp clip masked_fill masked_select masked_scatter scatter scatter_add scatter_reduce"
    " index_add index_fill index_copy take take_along_dim repeat_interleave bucketize searchsorted isin"
    " cross kron tensordot baddbmm hstack vstack concatenate complex polar dist solve cholesky_solve stft"
    " istft normal cosine_similarity pairwise_distance layer_norm group_norm batch_norm prelu"
    " scaled_dot_product_attention mse_loss l1_loss smooth_l1_loss huber_loss nll_loss cross_entropy"
    " binary_cross_entropy kl_div binary_cross_entropy_with_logits kl_divergence"
)
"""The calls that prove a mix to be an error, also in place. A test holds them against the simulator."""
COLLECTIVES = _words(
    "all_reduce reduce broadcast all_gather all_gather_into_tensor reduce_scatter_tensor all_to_all_single"
)

VIEWS = _words(
    "view reshape t transpose permute squeeze unsqueeze expand expand_as view_as flatten narrow detach"
    " select diagonal unflatten contiguous"
)
SAME_OBJECT = _words("float contiguous requires_grad_ pin_memory share_memory_ coalesce")
"""They return the tensor itself when it is already as asked, as a new float tensor is."""
RESHAPES = _words(
    "view reshape expand repeat tile expand_as view_as reshape_as flatten repeat_interleave stack cat concat"
    " outer diag diag_embed meshgrid one_hot gather index_select broadcast_to unflatten"
)
"""Their result has dimensions, whatever the operand had."""
REDUCTIONS = _words("sum mean max min prod norm std var median any all argmax argmin amax amin logsumexp")
TO_SCALAR = _words("det logdet trace dot")
SPLITS = _words("chunk split unbind meshgrid tensor_split broadcast_tensors qr svd eig eigh")
TO_PYTHON = _words(
    "item dim numel ndimension nelement element_size stride is_floating_point is_complex is_contiguous"
    " data_ptr backward register_hook retain_grad"
)
MOVES = _words("to cuda cpu type_as type xpu npu")
TENSOR_ONLY_METHODS = _words(
    "unsqueeze view expand expand_as permute contiguous detach clone cos sin exp log sqrt rsqrt pow matmul mm"
    " t masked_fill softmax sigmoid clamp gather index_select dim numel size abs chunk unbind new_zeros"
    " new_ones new_full new_empty new_tensor"
)
"""Modules, lists and NumPy arrays have none of these."""
SHARED_METHODS = _words(
    "reshape repeat transpose flatten squeeze float double half long bool int sum mean max min std var split"
    " add sub mul div add_ mul_ eq ne gt lt masked_fill_ scatter scatter_ scatter_add_ index_add_ dot mm bmm"
)
"""Likely a tensor's, when they are called on an input."""
TENSOR_ATTRIBUTES = _words("T mT H mH data real imag")
DISTRIBUTION_TENSORS = _words("mean stddev variance loc scale probs logits mode base_dist covariance_matrix")

WIDE_DTYPES = _words("float64 double complex64 complex128 cfloat cdouble")
COMPLEX_RESULTS = _words("polar complex view_as_complex fft rfft fft2 rfft2 fftn rfftn")

LAYER_CONTAINERS = _words("Sequential ModuleList ModuleDict DataParallel DistributedDataParallel")
PARAMETER_CONTAINERS = _words("ParameterList ParameterDict")
STATEFUL_LAYER = re.compile(
    r"Linear|Conv|Embedding|LSTM|GRU|RNN|BatchNorm|LayerNorm|GroupNorm|RMSNorm|PReLU|Attention|Transformer"
    r"|^Bilinear|WithLoss|^Parameter"
)
LAYER_LIKE_NAME = re.compile(r"(?:Conv|Block|Layer|Net|Attention|Encoder|Decoder|Linear|MLP|Head)(?:\dd)?$")
"""A class from a library that is not read is taken for a module if it is named like one."""
MODEL_BUILDERS = ("torchvision.models.", "timm.create_model")
LAYER_PARAMETERS = _words(
    "weight bias in_proj_weight in_proj_bias weight_ih weight_hh weight_ih_l0 weight_hh_l0"
)
LAYER_BUFFERS = _words("running_mean running_var num_batches_tracked")
LOSS_BUFFERS = _words("weight pos_weight")
WEIGHTED_LOSS = re.compile(
    r"torch\.nn\.[\w.]*(?:_Weighted|NLL|BCE|BCEWithLogits|CrossEntropy|MultiMargin|MultiLabelSoftMargin)Loss"
)
RETURN_THE_LAYER = _words(
    "to cuda cpu float double half bfloat16 eval train requires_grad_ apply to_empty type"
)
LAYER_WRAPPERS = _words("weight_norm spectral_norm orthogonal compile script")
MEMOISERS = _words("lru_cache cache cached_property lazy_property memoize cached")
PLAIN_DECORATORS = _words("staticmethod classmethod property no_grad inference_mode enable_grad autocast")
"""They neither keep a function's result, nor hand it to other callers."""
FACTORY_CALL = re.compile(rf"torch\.(?:{'|'.join(sorted(FACTORIES))})\((?![^\n]*device)")
