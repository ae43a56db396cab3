"""A frozen dataclass that is quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which for all of preflight's is a third of its start.
Here only `__init__` is compiled, and it is mypy that refuses an assignment to a field.
"""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from typing_extensions import dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    made: Any = cls
    made.__doc__ = cls.__doc__ or cls.__name__  # Or one is written from its signature.
    names = [each.name for each in fields(dataclass(made, eq=False, repr=False)) if each.compare]

    def values(self: T) -> tuple[object, ...]:
        return tuple([getattr(self, name) for name in names])

    made.__eq__ = lambda self, other: values(self) == values(other) if type(other) is type(self) else NotImplemented
    made.__hash__ = lambda self: hash(values(self))
    made.__repr__ = lambda self: f"{cls.__name__}({', '.join(map('{}={!r}'.format, names, values(self)))})"
    return cls
