"""The counterparts of `nn.ParameterList` and `nn.ParameterDict` for tensors that are not trained."""

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import Any, Self, overload

from torch import Tensor, nn

from torchstray.compat.registration import buffer_table
from torchstray.compat.scripting import substitute_in_next_script


class _Buffers(nn.Module):
    """As in torch's containers, a value that is no tensor is kept as an ordinary attribute."""

    def __init__(self, persistent: bool) -> None:
        super().__init__()
        if not isinstance(persistent, bool):
            raise TypeError(f"persistent must be True or False, not {persistent!r}")
        self._persistent = persistent

    def _store(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            self._remove(name)
            setattr(self, name, value)
            return
        if name not in buffer_table(self):
            self._remove(name)
        # A buffer that needs gradients would stop being a leaf at the first move.
        constant = value.detach() if isinstance(value, nn.Parameter) else value
        self.register_buffer(name, constant, persistent=self._persistent)

    def _remove(self, name: str) -> None:
        if hasattr(self, name):
            delattr(self, name)

    def _describe(self, entries: Iterable[tuple[object, Any]]) -> str:
        return "\n".join(f"({key}): {_summary(value)}" for key, value in entries)

    def __prepare_scriptable__(self) -> Self:
        substitute_in_next_script(_scriptable)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"{type(self).__name__} should not be called.")


def _scriptable(module: nn.Module) -> nn.Module:
    """TorchScript knows no container of buffers, so it gets frozen parameters with the same memory."""

    def frozen(value: Any) -> Any:
        return nn.Parameter(value, requires_grad=False) if isinstance(value, Tensor) else value

    if isinstance(module, BufferList):
        return nn.ParameterList(map(frozen, module))
    if isinstance(module, BufferDict):
        return nn.ParameterDict([(key, frozen(value)) for key, value in module.items()])
    return module


def _summary(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"Object of type: {type(value).__name__}"
    place = "" if value.device.type == "cpu" else f" ({value.device})"
    return f"Buffer containing: [{value.dtype} of size {'x'.join(map(str, value.shape))}{place}]"


class BufferList(_Buffers):
    """A list of tensors that move with their module. With `persistent=False`, checkpoints leave them out.

    >>> model = nn.Module()
    >>> model.kernels = torchstray.BufferList([torch.ones(3), torch.ones(5)])
    >>> model.half().kernels[1].dtype, list(model.state_dict())
    (torch.float16, ['kernels.0', 'kernels.1'])
    """

    def __init__(self, values: Iterable[Any] | None = None, *, persistent: bool = True) -> None:
        super().__init__(persistent)
        self._size = 0
        if values is not None:
            self.extend(values)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(
                [self[i] for i in range(*index.indices(len(self)))], persistent=self._persistent
            )
        return getattr(self, self._name(index))

    def __setitem__(self, index: int, value: Any) -> None:
        self._store(self._name(index), value)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(len(self))])

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def append(self, value: Any) -> Self:
        self._store(str(self._size), value)
        self._size += 1
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        if isinstance(values, Tensor) or not isinstance(values, Iterable):
            raise TypeError(f"BufferList takes an iterable of tensors, not a {type(values).__name__}")
        for value in list(values):
            self.append(value)
        return self

    def extra_repr(self) -> str:
        return self._describe(enumerate(self))

    def _name(self, index: int) -> str:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is out of range for a BufferList of length {len(self)}")
        return str(position % len(self))


class BufferDict(_Buffers):
    """A dict of tensors that move with their module. With `persistent=False`, checkpoints leave them out.

    >>> model = nn.Module()
    >>> model.masks = torchstray.BufferDict({"causal": torch.ones(4, 4).tril()}, persistent=False)
    >>> model.half().masks["causal"].dtype, list(model.state_dict())
    (torch.float16, [])
    """

    def __init__(self, buffers: Any = None, *, persistent: bool = True) -> None:
        super().__init__(persistent)
        self._keys: dict[str, None] = {}
        if buffers is not None:
            self.update(buffers)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._check(key)
        self._store(key, value)
        self._keys[key] = None

    def __delitem__(self, key: str) -> None:
        del self._keys[key]
        self._remove(key)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __or__(self, other: Any) -> Self:
        merged = self.copy()
        merged.update(other)
        return merged

    def __ror__(self, other: Any) -> Self:
        return type(self)(other, persistent=self._persistent) | self

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def copy(self) -> Self:
        return type(self)(self, persistent=self._persistent)

    def fromkeys(self, keys: Iterable[str], default: Any = None) -> Self:
        return type(self)([(key, default) for key in keys], persistent=self._persistent)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._keys else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: str) -> Any:
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[str, Any]:
        if not self._keys:
            raise KeyError("popitem(): BufferDict is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def keys(self) -> KeysView[str]:
        return self._keys.keys()

    def values(self) -> list[Any]:
        return [self[key] for key in self._keys]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self._keys]

    def update(self, buffers: Any) -> None:
        """As in `nn.ParameterDict`, the keys of a plain mapping are sorted, and other orders are kept."""
        if isinstance(buffers, OrderedDict | BufferDict):
            pairs = list(buffers.items())
        elif isinstance(buffers, Mapping):
            pairs = sorted(buffers.items(), key=lambda pair: str(pair[0]))
        else:
            pairs = _pairs(buffers)
        for key, _ in pairs:
            self._check(key)
        for key, value in pairs:
            self[key] = value

    def extra_repr(self) -> str:
        return self._describe(self.items())

    def _check(self, key: object) -> None:
        if not isinstance(key, str):
            raise TypeError(f"A BufferDict's keys are strings, not {type(key).__name__}")
        if not key or "." in key:
            raise KeyError(f"{key!r} cannot be a key: a buffer's name is not empty, and has no '.'")
        if key not in self._keys and hasattr(self, key):
            raise KeyError(f"{key!r} cannot be a key: it is an attribute of BufferDict")


def _pairs(buffers: object) -> list[tuple[Any, Any]]:
    if isinstance(buffers, Tensor) or not isinstance(buffers, Iterable):
        raise TypeError(f"BufferDict takes a mapping or key/value pairs, not a {type(buffers).__name__}")
    pairs = []
    for position, pair in enumerate(buffers):
        if not isinstance(pair, Iterable):
            raise TypeError(f"Element {position} is a {type(pair).__name__}, not a key/value pair")
        if len(parts := tuple(pair)) != 2:
            raise ValueError(f"Element {position} has length {len(parts)}, and a key/value pair has 2")
        pairs.append((parts[0], parts[1]))
    return pairs


# Pickles then name the public path, which never changes.
BufferList.__module__ = BufferDict.__module__ = "torchstray"
