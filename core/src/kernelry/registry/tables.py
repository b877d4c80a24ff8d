"""How the registry keeps its entries: in tables of stacks, which can be copied and inherited."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from kernelry import dtypes
from kernelry.errors import RegistryError
from kernelry.registry import catalogue
from kernelry.registry.discovery import Plugin
from kernelry.registry.entries import KernelConfig, Registration
from kernelry.specification import Spec


class Owner(NamedTuple):
    """Who is registering: a plugin's name, and a tag by which to roll its entries back."""

    plugin: str | None
    tag: object


@dataclass(eq=False)
class Entry:
    """One registration, in the stack of those for its name."""

    value: Any
    owner: Owner
    override: bool


class Copy(NamedTuple):
    source: str
    target: str
    owner: Owner
    replaces: list[Entry]


Table: TypeAlias = tuple[str, str]
BACKENDS, SPECS, DTYPES = ("backend", ""), ("spec", ""), ("dtype", "")
HOOKS = ("hook", "")
RULE = "rule"
DERIVED = (RULE, "derived gradient")
# Before the name of a built-in kernel, this names it even when somebody else has taken that name.
QUALIFIER = "kernelry."


def describe(table: Table, name: str) -> str:
    """An entry's place in words, such as "the kernel Sqrt on 'cpu'"."""
    what, backend = (table[1], "") if table[0] == RULE else table
    return f"the {what} {name}" + f" on {backend!r}" * bool(backend)


class Tables:
    """A stack of entries for each name in each table. The one on top wins.

    That is the newest, unless the user prefers the plugin of another: `favour` says how much.
    What kernelry's own packages have added since the first release gives way to everybody else.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.version = 0
        self.listeners: list[Callable[[], None]] = []
        self.finish_loading: Callable[[], None] | None = None
        self.plugins: list[Plugin] = []
        self.favour: Callable[[Owner, str], int] = lambda owner, name: 0
        self._tables: dict[Table, dict[str, list[Entry]]] = {}
        self._owner = Owner(None, None)
        self._waiting_copies: list[Copy] = []
        self._dtypes: list[dtypes.DTypeInfo] = []
        self._shared_names: set[str] = set()
        self._aside: dict[str, Spec] = {}

    def _make_waiting(self, copy: Copy) -> None:
        with self._changing():
            self._waiting_copies.remove(copy)
            self._copy(copy)

    def _copy(self, copy: Copy) -> None:
        regular = [("kernel", name) for name in self._lineage(copy.source)]
        names = self._names_in(regular)
        if not names and not self._entries(BACKENDS, copy.source):
            known = [config.name for config in self._newest_of_each(BACKENDS)]
            raise RegistryError(f"cannot copy from unknown backend {copy.source!r}; known: {known}")
        if copy.source == copy.target:
            return
        last = self._last_resort_tables(copy.source)
        only_last = [name for name in self._names_in(last) if name not in names]
        for kind, tables, chosen in (("kernel", regular, names), ("last", last, only_last)):
            for name in chosen:
                copies = [
                    Entry(dataclasses.replace(config, backend_name=copy.target), copy.owner, False)
                    for config in reversed(self._gather(tables, name))
                ]
                stack = self._stack((kind, copy.target), name)
                replaced = [
                    entry
                    for entry in stack
                    if entry in copy.replaces
                    and not all(self._gives_way((kind, ""), name, each, entry) for each in copies)
                ]
                kept = [e for e in stack if kind == "kernel" and e not in replaced]
                stack[:] = copies + kept

    def _add(self, table: Table, name: str, value: Any, override: bool) -> Registration:
        with self._changing():
            stack, entry = self._stack(table, name), Entry(value, self._owner, override)
            if stack:
                self._place(table, name, entry, stack)
            else:
                stack.append(entry)

        def remove() -> None:
            with self._changing():
                for stack in self._tables.get(table, {}).values():  # It may have been renamed.
                    if entry in stack:
                        stack.remove(entry)

        return Registration(remove)

    def _place(self, table: Table, name: str, entry: Entry, stack: list[Entry]) -> None:
        """Put an entry among others of its name. The last in a stack is the one in force."""
        above = [other for other in stack if self._gives_way(table, name, entry, other)]
        below = [other for other in stack if self._gives_way(table, name, other, entry)]
        rivals = [other for other in stack if other not in above + below]
        if entry.override or not rivals:
            stack.append(entry)
        elif self.finish_loading is not None and all(other.override for other in rivals):
            stack.insert(0, entry)
        else:
            raise RegistryError(
                f"{describe(table, name)} is already registered, by "
                f"{rivals[-1].owner.plugin or 'this program'}"
                + "; pass override=True to replace it"
                * (table != HOOKS)
            )
        stack.sort(key=lambda other: (other in above) - (other in below))
        if len(stack) > 1 and any(self.favour(each.owner, name) for each in stack):
            stack.sort(key=lambda e: (e.owner.plugin is None, self.favour(e.owner, name)))

    def _is_built_in(self, entry: Entry) -> bool:
        """Whether one of kernelry's own packages wrote an entry, whoever has copied it since."""
        author = entry.owner.tag
        if isinstance(entry.value, KernelConfig) and entry.value.plugin != entry.owner.plugin:
            author = next((each for each in self.plugins if each.name == entry.value.plugin), None)
        return isinstance(author, Plugin) and author.distribution in catalogue.PACKAGES

    def _gives_way(self, table: Table, name: str, entry: Entry, other: Entry) -> bool:
        if not self._is_built_in(entry) or self._is_built_in(other):
            return False
        home = ("kernel", entry.value.origin) if isinstance(entry.value, KernelConfig) else table
        return name not in catalogue.first_release().get(" ".join(home).strip(), ())

    def _share_out(self, name: str) -> None:
        """Keep a built-in kernel under its qualified name while another spec has the plain one."""
        specs = self._entries(SPECS, name)
        for entry in specs:
            if any(self._gives_way(SPECS, name, entry, other) for other in specs):
                self._aside[name] = entry.value
        if name not in self._aside:
            return
        if all(map(self._is_built_in, specs)):
            self._rename(QUALIFIER + name, name, lambda _: True)
            self._aside.pop(name).name = name
        else:
            self._rename(name, QUALIFIER + name, self._is_built_in)
            self._aside[name].name = QUALIFIER + name

    def _rename(self, old: str, new: str, is_moved: Callable[[Entry], bool]) -> None:
        for (what, _), stacks in self._tables.items():
            if what not in (BACKENDS[0], DTYPES[0], HOOKS[0]) and (
                moved := [entry for entry in stacks.get(old, ()) if is_moved(entry)]
            ):
                for entry in moved:
                    stacks[old].remove(entry)
                    if isinstance(entry.value, KernelConfig):
                        entry.value = dataclasses.replace(entry.value, kernel_name=new)
                stack = stacks.setdefault(new, [])
                stack[:] = sorted(stack + moved, key=self._is_built_in, reverse=True)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self.lock:
            yield
            for name in tuple(self._shared_names):
                self._share_out(name)
                if not self._entries(SPECS, name):
                    self._shared_names.remove(name)
            self.version += 1
            if self._dtypes or self._tables.get(DTYPES):
                self._dtypes = self._newest_of_each(DTYPES)
                dtypes.set_plugin_dtypes(self._dtypes)
        for listener in self.listeners:
            listener()

    def _settle(self) -> None:
        """Before a plugin looks something up, load the plugins that might provide it."""
        if self.finish_loading is not None:
            self.finish_loading()
            while own := [copy for copy in self._waiting_copies if copy.owner is self._owner]:
                self._make_waiting(own[0])

    def _stack(self, table: Table, name: str) -> list[Entry]:
        """A stack to add to."""
        if table == SPECS and self._entries(SPECS, name):
            self._shared_names.add(name)
        return self._tables.setdefault(table, {}).setdefault(name, [])

    def _entries(self, table: Table, name: str) -> list[Entry]:
        return self._tables.get(table, {}).get(name, [])

    def _newest(self, table: Table, name: str) -> Any:
        self._settle()
        stack = self._entries(table, name)
        return stack[-1].value if stack else None

    def _newest_of_each(self, table: Table) -> list[Any]:
        with self.lock:
            return [stack[-1].value for stack in self._tables.get(table, {}).values() if stack]

    def _gather(self, tables: list[Table], name: str) -> list[KernelConfig]:
        with self.lock:
            return [e.value for table in tables for e in reversed(self._entries(table, name))]

    def _names_in(self, tables: list[Table]) -> list[str]:
        return sorted({c.kernel_name for table in tables for c in self._newest_of_each(table)})

    def _lineage(self, name: str) -> list[str]:
        found, pending = [], [name]
        with self.lock:
            while pending:
                if (current := pending.pop()) not in found:
                    found.append(current)
                    for entry in self._entries(BACKENDS, current)[-1:]:
                        pending += reversed(entry.value.inherits)
        return found

    def _last_resort_tables(self, name: str) -> list[Table]:
        tables = []
        with self.lock:
            for member in self._lineage(name):
                tables.append(("last", member))
                for entry in self._entries(BACKENDS, member)[-1:]:
                    tables += [("kernel", other) for other in entry.value.last_resort]
        return tables
