"""Taking the place of another library's class."""

from collections.abc import Callable
from typing import Any


def constructed_by(original: type, construct: Callable[..., Any], *, instances: type | None = None) -> type:
    """A class that is `original`, except that calling it calls `construct`.

    That gives either an instance of `original` or one of `instances`, and `isinstance` accepts both.
    """
    metaclass: Any = type(original)

    class Meta(metaclass):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:  # noqa: N805
            return construct(*args, **kwargs) if cls is result else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:  # noqa: N805
            if cls is result:
                return isinstance(value, (original, instances or original))
            return bool(super().__instancecheck__(value))

        def __subclasscheck__(cls, kind: type) -> bool:  # noqa: N805
            if cls is result:
                return issubclass(kind, (original, instances or original))
            return bool(super().__subclasscheck__(kind))

    result: type = Meta(original.__name__, (original,), {"__module__": original.__module__})
    return result
