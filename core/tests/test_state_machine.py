"""Random sequences of registry calls, checked against a model that is a few dicts and lists."""

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu import CpuBackend

NAMES = ("a", "b", "c")
ON_CPU = {"Sqrt": 2.0, "Neg": -4.0}


@dataclass(eq=False)
class Kernel:
    """A kernel in the model: it gives its number, and a copy is another object."""

    number: int
    declines: bool


class Machine:
    """Each rule acts on kernelry and on the model, and checks that they agree."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 100
        self.hook_calls, self.expected_hook_calls = Counter(), Counter()
        self.tensors = []
        self.forget()

    def forget(self):
        self.parents, self.stacks, self.handles, self.set_up = {}, {}, [], set()
        self.selected = None

    def kernel_candidates(self, backend, name, seen=()):
        found = self.stacks.get((backend, name), [])[::-1]
        parent = self.parents.get(backend)
        if parent and parent not in (*seen, backend):
            found += self.kernel_candidates(parent, name, (*seen, backend))
        return found

    def pick(self):
        return self.random.choice(NAMES), self.random.choice(list(ON_CPU))

    def register_backend(self):
        backend, parent = self.random.choice(NAMES), self.random.choice((None, *NAMES))
        inherits = [parent] if parent else []
        if backend in self.parents:
            with pytest.raises(kr.RegistryError):
                kr.register_backend(backend, CpuBackend)
        else:
            kr.register_backend(backend, CpuBackend, priority=-1, inherits=inherits)
            self.parents[backend] = parent

    def remove_backend(self):
        backend = self.random.choice(NAMES)
        if backend in self.parents:
            kr.remove_backend(backend)
            del self.parents[backend]
            self.selected = None if self.selected == backend else self.selected
        else:
            with pytest.raises(kr.RegistryError):
                kr.remove_backend(backend)

    def register_kernel(self):
        (backend, name), override = self.pick(), self.random.random() < 0.7
        self.count += 1
        kernel = Kernel(self.count, declines=self.random.random() < 0.25)
        stack = self.stacks.setdefault((backend, name), [])

        def register():
            return kr.register_kernel(
                name,
                backend,
                lambda call, x: np.float32(kernel.number),
                setup=lambda _: self.hook_calls.update([("setup", kernel.number)]),
                dispose=lambda _: self.hook_calls.update([("dispose", kernel.number)]),
                supports=lambda call: not kernel.declines,
                override=override,
            )

        if stack and not override:
            with pytest.raises(kr.RegistryError):
                register()
        else:
            self.handles.append((register(), kernel))
            stack.append(kernel)

    def remove_kernel(self):
        if self.handles:
            handle, kernel = self.random.choice(self.handles)
            handle.remove()
            for stack in self.stacks.values():
                stack[:] = [each for each in stack if each is not kernel]

    def unregister_kernel(self):
        backend, name = self.pick()
        if self.stacks.get((backend, name)):
            kr.unregister_kernel(name, backend)
            self.stacks[backend, name].pop()
        else:
            with pytest.raises(kr.RegistryError):
                kr.unregister_kernel(name, backend)

    def copy(self):
        source, target = self.random.sample(NAMES, 2)
        lists = {name: self.kernel_candidates(source, name) for name in ON_CPU}
        if source not in self.parents and not any(lists.values()):
            with pytest.raises(kr.RegistryError):
                kr.copy_registered_kernels(source, target)
            return
        kr.copy_registered_kernels(source, target)
        for name, kernels in lists.items():
            if kernels:
                self.stacks[target, name] = [Kernel(k.number, k.declines) for k in kernels[::-1]]

    def select(self):
        backend = self.random.choice(NAMES)
        if backend in self.parents:
            kr.set_backend(backend)
            self.selected = backend
        else:
            with pytest.raises(kr.RegistryError):
                kr.set_backend(backend)

    def compute(self):
        backend, name = self.selected or "cpu", self.pick()[1]
        assert kr.get_backend() == backend
        chosen = next((k for k in self.kernel_candidates(backend, name) if not k.declines), None)
        if chosen is None and backend != "cpu":
            with pytest.raises(kr.MissingKernelError), kr.fallback("error"):
                kr.run_kernel(name, [4.0])
        if chosen is not None and (backend, name, chosen) not in self.set_up:
            self.set_up.add((backend, name, chosen))
            self.expected_hook_calls["setup", chosen.number] += 1
        with kr.fallback("allow"):
            result = kr.run_kernel(name, [4.0])
        self.tensors = [*self.tensors[-9:], (result, chosen.number if chosen else ON_CPU[name])]

    def reset(self):
        kr.reset()
        set_up = self.set_up
        self.forget()
        self.set_up = set_up

    def check(self):
        for backend, name, kernel in list(self.set_up):
            if backend not in self.parents or kernel not in self.kernel_candidates(backend, name):
                self.set_up.remove((backend, name, kernel))
                self.expected_hook_calls["dispose", kernel.number] += 1
        assert self.hook_calls == self.expected_hook_calls
        assert {each.name for each in kr.backends() if each.plugin is None} == set(self.parents)
        for backend in NAMES:
            listed = {each.kernel_name for each in kr.kernels_for_backend(backend)}
            assert listed == {name for name in ON_CPU if self.kernel_candidates(backend, name)}
        assert [float(tensor) for tensor, _ in self.tensors] == [n for _, n in self.tensors]


@pytest.mark.parametrize("seed", range(4))
def test_the_engine_agrees_with_a_model_of_the_rules(fresh, monkeypatch, seed):
    monkeypatch.setenv("KERNELRY_BACKEND", "cpu")
    kr.reset()
    machine = Machine(seed)
    weights = {
        machine.register_backend: 12,
        machine.remove_backend: 5,
        machine.register_kernel: 20,
        machine.remove_kernel: 10,
        machine.unregister_kernel: 10,
        machine.copy: 8,
        machine.select: 15,
        machine.compute: 45,
        machine.reset: 0.5,
    }
    for rule in machine.random.choices(list(weights), list(weights.values()), k=1000):
        rule()
        machine.check()
    assert sum(role == "dispose" for role, _ in machine.hook_calls) > 10
