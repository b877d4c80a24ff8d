"""The tables that say how a language spells the IR."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import kernelry as kr
from kernelry_portable.language.formats import Format, Storages, check_format, find_format
from kernelry_portable.language.ir import FLOAT16, SUBGROUP_SIZES, UINT16, DType
from kernelry_portable.language.tiles.fragments import Fragments

Layout = Literal["plain", "vector", "atomic"]


class Declaration(NamedTuple):
    """An array that a program uses.

    Attributes:
        element: The name of the dtype that its elements are stored as.
        layout: "vector" if it is accessed four elements at a time, "atomic" if by atomics.
        size: The number of elements of a shared array.
    """

    name: str
    element: str
    layout: Layout
    size: int
    is_read: bool
    is_written: bool


class Listing(NamedTuple):
    """A printed body, and what the text around it must declare.

    The body expects an int32 `index` if `threads` is None, and `group` and `thread` otherwise.

    Attributes:
        scalars: The name and the dtype's name of each run-time argument.
        threads: The size of a group kernel's groups; None for a map kernel.
        group_size: The size of the groups that the program is launched in.
        bound: An expression that `index` or `group` must stay below for the body to run; None if
            no launch can pass it.
        helpers: The text of the dialect's helpers that the body calls.
        copies: How many sets of `buffers` are bound, one after the other. The grid's third axis
            says which set a group works on.
        templates_used: The keys of the templates that the body was printed with.
    """

    body: str
    buffers: tuple[Declaration, ...]
    shared: tuple[Declaration, ...]
    scalars: tuple[tuple[str, str], ...]
    threads: int | None
    group_size: int
    bound: str | None
    helpers: str
    copies: int = 1
    templates_used: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Dialect:
    """How one language spells the IR. Start from `kp.C99` and call `extended`.

    Attributes:
        frame: Wraps a `Listing` into a whole source text.
        types: The language's type for "bool", "int32", "uint32" and "float32", and for their
            4-vectors, such as "float32x4", if it has them. Buffers hold any other integer or
            "float64" that is named here as such, and the rest as their formats' codes in words.
        templates: A format string for each operation and statement; `C99` shows them all. The
            most specific key wins: "less.float32" (by the first operand) before "less", and
            "load.vector.float16" before "load.vector", "load.float16" and "load". An optional
            operation that is left out is built from the required ones.
        helpers: Text that a program needs at its top if it uses the template of that key.
        has_half: Whether it loads and stores float16 by itself.
        has_copies: Whether `frame` takes a listing of several `copies`.
        has_short_shared: Whether `frame` and the templates take shared arrays of "float16" and
            "uint16", as far as buffers can have those.
        has_open_edges: Whether `exp`, `sqrt` and the like are right only for finite arguments and
            results, and a division within a few ulp, so that the rest must be mended. The template
            "hidden_zero" implies it.
        subgroup_size: With the template "shuffle_xor", the fewest threads that the compiler may
            put in a subgroup, or 32 if that is less. A trial on the device may lower it.
        formats: Its own ways to decode and encode the elements of some dtypes.
        fragments: The matrix instructions that its "matrix_" templates spell, the best first.
    """

    name: str
    frame: Callable[[Listing], str]
    types: Mapping[str, str]
    templates: Mapping[str, str]
    helpers: Mapping[str, str] = field(default_factory=dict)
    has_half: bool = False
    has_copies: bool = False
    formats: Mapping[DType, Format] = field(default_factory=dict)
    has_short_shared: bool = False
    subgroup_size: int = 32
    fragments: Sequence[Fragments] = ()
    has_open_edges: bool = False

    def __post_init__(self) -> None:
        for dtype, form in self.formats.items():
            check_format(dtype, form)
            if (known := find_format(dtype)) and known.value_dtype != form.value_dtype:
                raise kr.InvalidArgumentError(
                    f"kernels compute on {dtype} as {known.value_dtype}, so the format that the"
                    f" dialect {self.name} gives it must too"
                )

    @functools.cached_property
    def storages(self) -> Storages:
        """How buffers hold each dtype."""
        elements = self.types.keys() - {"bool", "float16"} | (
            {"float16"} if self.has_half else set()
        )
        # A store that takes no index is a fragment's, which writes one word for its element.
        return Storages(elements, "{index}" in self.templates["store"], self.formats)

    @functools.cached_property
    def _natives(self) -> frozenset[str]:
        """The keys of its templates, and names for what else a trace may ask about."""
        short = (each for each in (FLOAT16, UINT16) if self.storages.of(each).element == each)
        sizes = [size for size in SUBGROUP_SIZES if size <= self.subgroup_size]
        return frozenset(self.templates).union(
            (f"shared.{dtype}" for dtype in short if self.has_short_shared),
            (f"subgroups.{size}" for size in sizes if "shuffle_xor" in self.templates),
            ["open_edges"] if self.has_open_edges or "hidden_zero" in self.templates else [],
            (f"ballot.{size}" for size in sizes if "ballot" in self.templates),
        )

    @property
    def dtypes(self) -> frozenset[DType]:
        """The dtypes of the tensors that kernels in this dialect can take."""
        return frozenset(filter(self.storages.holds, kr.dtypes.known_dtypes()))

    def extended(
        self,
        name: str,
        *,
        frame: Callable[[Listing], str] | None = None,
        types: Mapping[str, str] | None = None,
        templates: Mapping[str, str | None] | None = None,
        helpers: Mapping[str, str] | None = None,
        has_half: bool | None = None,
        has_copies: bool | None = None,
        formats: Mapping[DType, Format] | None = None,
        has_short_shared: bool | None = None,
        subgroup_size: int | None = None,
        fragments: Sequence[Fragments] | None = None,
        has_open_edges: bool | None = None,
    ) -> Dialect:
        """Return this dialect with entries added or replaced; a template of None is removed."""
        changed = templates or {}
        merged = {**self.templates, **changed}
        kept_helpers = {key: text for key, text in self.helpers.items() if key not in changed}
        return replace(
            self,
            name=name,
            frame=frame or self.frame,
            types={**self.types, **(types or {})},
            templates={key: text for key, text in merged.items() if text is not None},
            helpers={**kept_helpers, **(helpers or {})},
            has_half=self.has_half if has_half is None else has_half,
            has_copies=self.has_copies if has_copies is None else has_copies,
            formats={**self.formats, **(formats or {})},
            has_short_shared=(
                self.has_short_shared and frame is None
                if has_short_shared is None
                else has_short_shared
            ),
            subgroup_size=subgroup_size or self.subgroup_size,
            fragments=tuple(self.fragments if fragments is None else fragments),
            has_open_edges=self.has_open_edges if has_open_edges is None else has_open_edges,
        )

    def element(self, dtype: DType, word: DType) -> str:
        """Return the name of the dtype that holds an element which has a `word` to itself.

        A `Declaration` gives what a program's buffer really holds, which may be packed elements.
        """
        return "float16" if dtype == FLOAT16 and self.has_half else word.name


def calls(*names: str, arity: int = 1, suffix: str = "") -> dict[str, str]:
    """Return templates for operations that a language has as functions of the same name.

    >>> calls("hypot", arity=2, suffix="f")
    {'hypot': 'hypotf({0}, {1})'}
    """
    operands = ", ".join(f"{{{k}}}" for k in range(arity))
    return {name: f"{name}{suffix}({operands})" for name in names}
