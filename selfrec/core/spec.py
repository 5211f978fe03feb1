"""Options, declared once. Nothing heavy is imported here, since `--help` reads them."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from os import PathLike
from typing import Annotated, Any, NewType, ParamSpec, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    PlainValidator,
    ValidationError,
)
from pydantic.fields import FieldInfo

from selfrec.core.arguments import explain_fields, plain
from selfrec.core.layers import LayerChoice

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="Spec")


class Spec(BaseModel):
    """Options as fields, each with its type, default, limits and docstring.

    A function's keywords and docs, a command's flags and a plan's table are all made from it. A
    field with `Field(kw_only=False)` can be given by position.
    """

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        extra="forbid",
        use_attribute_docstrings=True,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    @classmethod
    def of(cls, **options: Any) -> Self:
        """The constructor, with a user's mistakes put in plain words."""
        try:
            return cls(**plain(options))
        except ValidationError as error:
            raise explain_fields(error, cls.options()) from None

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """In the order of the docs: positional ones, those that decide the result, and the rest."""

        def rank(name: str) -> tuple[bool, bool]:
            field = cls.model_fields[name]
            return not is_positional(field), bool(field.exclude) and not is_positional(field)

        return {name: cls.model_fields[name] for name in sorted(cls.model_fields, key=rank)}

    def settings(self, **resolved: Any) -> dict[str, Any]:
        """The options that decide the result. Give what the run resolved, such as its layers."""
        fields = type(self).model_fields
        return {name: vars(self)[name] for name in fields if not fields[name].exclude} | resolved

    def part(self, spec: type["Spec"]) -> dict[str, Any]:
        """The options that it shares with another spec, as keywords."""
        return {name: value for name, value in vars(self).items() if name in spec.model_fields}


@dataclass(frozen=True)
class Flag:
    """How a shell gives an option, where that is not `--its-name VALUE`. It goes in `Annotated`."""

    name: str | None = None
    metavar: str | None = None
    is_argument: bool = False
    """It is given by position."""
    words: Any = None
    """`list[str]` for a flag that can be repeated, or a tuple type for one of several words."""
    read: Callable[[Any], Any] | None = None
    """From the shell's text to the option's value."""
    write: Callable[[Any], list[str] | None] | None = None
    """The inverse: a word for each repeat of the flag, or None if no flag can say this value."""
    python_only: bool = False

    def spelling(self, option: str) -> str:
        return self.name or f"--{option.replace('_', '-')}"


PYTHON_ONLY = Flag(python_only=True)
"""For an option that takes an object, so that no flag and no plan can give it."""

INCIDENTAL = Field(exclude=True)
"""For an option that says how the work is done, such as the device. It is not saved."""


def flag_of(field: FieldInfo) -> Flag:
    return next((each for each in reversed(field.metadata) if isinstance(each, Flag)), Flag())


def is_positional(field: FieldInfo) -> bool:
    return field.kw_only is False


def takes(spec: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Turn a function of a spec into a public function of its options, with the spec's docs."""
    kind: Any = spec

    def decorate(function: Callable[[S], R]) -> Callable[P, R]:
        signature = signature_of(kind, function.__annotations__.get("return"))

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> R:
            return function(kind.of(**signature.bind_partial(*args).arguments, **kwargs))

        call.__doc__ = docstring_of(kind)
        vars(call).update(__signature__=signature, spec=kind)
        return call

    return decorate


def signature_of(spec: type[Spec], returns: Any) -> inspect.Signature:
    Parameter = inspect.Parameter
    parameters = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD if is_positional(field) else Parameter.KEYWORD_ONLY,
            default=Parameter.empty if field.is_required() else field.default,
            annotation=field.annotation,
        )
        for name, field in spec.options().items()
    ]
    return inspect.Signature(parameters, return_annotation=returns)


def docstring_of(spec: type[Spec]) -> str:
    wrap = textwrap.TextWrapper(96, initial_indent=" " * 4, subsequent_indent=" " * 8).fill
    arguments = [wrap(f"{name}: {each.description or ''}") for name, each in spec.options().items()]
    return "\n".join([inspect.cleandoc(spec.__doc__ or ""), "", "Args:", *arguments])


def unimported(name: str, *classes: str) -> Any:
    """A type for classes that take seconds to import. A value is checked by its class's name."""

    def check(value: Any) -> Any:
        if not any(kind.__name__ in classes for kind in type(value).__mro__):
            hint = " Give an instance, not its class." if isinstance(value, type) else ""
            raise ValueError(f"It takes one of: {', '.join(classes)}.{hint}")
        return value

    return Annotated[cast(Any, NewType)(name, object), PlainValidator(check)]


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return tuple(part.strip() for part in value.split(","))
    return value if value is None else tuple(value) if isinstance(value, Iterable) else (value,)


def _layer_text(choice: Any) -> Any:
    if isinstance(choice, Iterable) and not isinstance(choice, str):
        return ",".join(map(str, choice))
    return str(choice) if isinstance(choice, int) else choice


COMMAS = BeforeValidator(_items)
"""Lets a sequence be given as one item, or as a flag gives it: "1,2". It is held as a tuple."""

Layers = Annotated[LayerChoice, BeforeValidator(_layer_text)]
"""A list of layers, or text such as `embed,0,10-12` or `all`."""

RunLike = str | InstanceOf[PathLike[str]]
"""A `Run`, or its folder."""

RunArgument = Annotated[RunLike, Flag(metavar="RUN", is_argument=True), INCIDENTAL]
RunsArgument = Annotated[
    RunLike | Annotated[Sequence[RunLike], COMMAS],
    Flag(metavar="RUN...", is_argument=True, words=list[str]),
    INCIDENTAL,
]
