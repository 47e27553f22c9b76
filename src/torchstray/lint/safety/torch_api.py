"""What the proofs know of torch and Python. A name that is not here proves nothing."""

import ast
import re

from torchstray.lint.flow.torch_names import FACTORIES, LAYER_BUFFERS, LAYER_PARAMETERS


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


DENSE_FACTORIES = FACTORIES - {"sparse_coo_tensor"}
GIVE_A_NEW_TENSOR = DENSE_FACTORIES - {"as_tensor", "asarray"} | _words(
    """zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones
    new_empty new_full new_tensor abs acos add addcmul addmm all amax amin angle any argmax argmin argsort
    asin atan atan2 bernoulli block_diag bmm broadcast_to bucketize cartesian_prod cat cdist ceil cholesky
    clamp clamp_max clamp_min clip clone complex concat concatenate cos cosh cross cumprod cumsum detach
    diag diag_embed diagonal diff div dot einsum eq erf exp expand expand_as expm1 fft fft2 fftshift flip
    floor fmod gather ge gt hstack ifft index_select inv inverse irfft isfinite isnan kron le lerp log log10
    log1p log2 log_softmax logical_and logical_not logical_or logsumexp lt masked_fill masked_select matmul
    matrix_power maximum mean minimum mm movedim mul multinomial mv nan_to_num narrow ne neg norm outer
    permute pinv polar pow prod reciprocal relu remainder repeat repeat_interleave reshape reshape_as rfft
    roll rot90 round rsqrt scatter scatter_add select sigmoid sign sin sinc sinh softmax sqrt square squeeze
    stack std stft sub sum t tan tanh tensordot tile trace transpose tril triu unflatten unfold unsqueeze
    var view view_as view_as_complex view_as_real vstack Variable"""
)
"""As functions of torch, and as methods of a tensor. The result is dense, and is never a Parameter."""
MAY_GIVE_THE_SAME_TENSOR = _words(
    """to cuda cpu type type_as float double half bfloat16 long int bool byte contiguous flatten
    as_tensor asarray"""
)
GIVE_SEVERAL_TENSORS = _words("meshgrid chunk split unbind qr svd eigh sort topk broadcast_tensors")
ALWAYS_VIEWS = _words("view t transpose permute squeeze unsqueeze expand narrow detach")
LAYER_TENSORS = LAYER_PARAMETERS | LAYER_BUFFERS
TENSOR_PROPERTIES = _words("T mT H mH data real imag")
ONLY_TENSORS_HAVE = _words(
    """size dim numel unsqueeze permute contiguous detach expand_as view_as masked_fill index_select softmax
    new_zeros new_ones new_empty new_full new_tensor type_as clamp sigmoid chunk unbind pow matmul"""
)
"""Methods that arrays, modules, containers and packed sequences lack."""
FUNCTIONAL = re.compile(r"torch\.nn\.functional\.(?!\w*(?:_indices|_forward)$|dropout)[a-z]\w*")
TENSOR_LAYER = re.compile(
    r"torch\.nn\.(?:(?:Lazy)?(?:Linear|Conv\w+)|Bilinear|Embedding|\w+Norm(?:\dd)?|\w*[ELi]LU|ReLU6|Tanh|Sigmoid"
    r"|(?:Log)?Softmax|Softplus|\w*AvgPool\dd|Flatten|Upsample|Transformer\w*|GRUCell|RNNCell|(?!\w*With)\w+Loss)"
)
"""It takes a tensor first, and gives one."""

ENDS_ON_ANY_DEVICE = _words(
    """shape size dim ndim numel nelement dtype device is_cuda requires_grad item tolist cpu cuda type_as
    is_floating_point"""
)
"""What is taken from a tensor with these does not depend on where the tensor was."""
WORKS_ON_ANY_DEVICE = (
    GIVE_A_NEW_TENSOR
    | MAY_GIVE_THE_SAME_TENSOR
    | GIVE_SEVERAL_TENSORS
    | TENSOR_PROPERTIES
    | _words(
        """max min median where nonzero unique copy fill zero uniform requires_grad index_add
    index_copy"""
    )
    | _words(
        """sample rsample log_prob entropy cdf icdf loc scale stddev variance probs logits items values
    get keys"""
    )
)
"""Methods of tensors, distributions and dicts, without the `_` of those that work in place."""
NUMPY_ARRAYS = frozenset(f"numpy.{name}" for name in _words("array asarray zeros ones arange linspace eye"))
WANTS_THE_CPU = re.compile(
    r"torch\.(?:\w*Tensor|from_numpy|tensor_split|save|\w*rng\w*|nn\.utils\.rnn\.\w+|(?:utils\.data|optim|distributed)\..*|autograd\.grad)"
)

MODULE_GIVES_MODULES = _words(
    """train eval cuda cpu xpu requires_grad_ share_memory modules named_modules children named_children
    get_submodule values items get pop copy"""
)
"""Methods of a module or a container whose result may be, or hold, the module."""
MODULE_CASTS = _words("half bfloat16 float double type")
MODULE_INTERNALS = _words(
    """buffers named_buffers _buffers _non_persistent_buffers_set _named_members _apply __dict__ __getattr__
    __getattribute__ __setattr__ __delattr__ __getstate__ __setstate__ __reduce__ __reduce_ex__"""
)
"""With the casts, `to` and `to_empty`, all of `nn.Module` that treats a buffer unlike a plain attribute."""
ONLY_LOOK = _words(
    """print len isinstance issubclass id repr str callable super bool torch.nn.Module.__init__
    torch.utils.checkpoint.checkpoint torch.utils.checkpoint.checkpoint_sequential"""
)
PASS_ON = _words(
    """list tuple dict set sorted reversed enumerate zip iter next copy.deepcopy collections.OrderedDict
    functools.partial itertools.chain typing.cast torch.compile torch.nn.Sequential torch.nn.ModuleList
    torch.nn.ModuleDict"""
)
"""Their result is, or holds, their argument."""
READ_A_CONTAINER = _words("len sum list tuple dict enumerate zip reversed sorted print isinstance")
_PLAIN_BASE = re.compile(
    r"(?:torch\.nn\.(?:modules\.(?:\w+\.)?)?(?!\w*Parallel)\w+|object|abc\.ABC|typing\.Generic|unittest\.TestCase)"
)
_DEVICE_NAME = re.compile(r"(?:^|_)(?:device|dev|rank|gpu)(?:_id|_index|\d)?$", re.IGNORECASE)


def is_plain_base(dotted: str) -> bool:
    """Whether a base class from a library does nothing with buffers that `nn.Module` does not."""
    return _PLAIN_BASE.fullmatch(dotted) is not None


def only_moves(call: ast.Call) -> bool:
    """Whether a call of `to` gives a device and no dtype."""
    options = [each.value for each in call.keywords if each.arg not in ("device", "non_blocking")]
    return not options and len(call.args) <= 1 and all(map(_is_device, call.args))


def _is_device(node: ast.expr) -> bool:
    match node:
        case ast.Constant("meta") | ast.Call(_, [ast.Constant("meta")]):
            return False  # That empties a buffer.
        case ast.Constant(str() | int()) | ast.JoinedStr():
            return True
        case ast.IfExp(body=first, orelse=second):
            return _is_device(first) and _is_device(second)
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            return _DEVICE_NAME.search(name) is not None
        case ast.Call(func=function):
            return _is_device(function)
    return False
