"""The `foreach` operators on whole lists, against PyTorch's on the host."""

import copy

import pytest

import kernelry as kr

torch = pytest.importorskip("torch")
pytest.importorskip("kernelry_torch")

SHAPES = [(3, 4), (5,), (), (0,), (2, 3, 2)]
NUMBERS = [0.5, -2, 3.0, 0.25, 7]
CALLS = [
    *(
        (name, others, {})
        for name in ("add", "sub", "mul", "div")
        for others in ([0.3], [NUMBERS], [list])
    ),
    ("add", [list], {"alpha": -0.1}),
    ("sub", [list], {"alpha": 3}),
    ("add", [torch.Tensor], {"alpha": 2}),
    ("mul", [torch.Tensor], {}),
    ("div", [torch.Tensor], {}),
    *((name, [list, list, value], {}) for name in ("addcmul", "addcdiv") for value in (2, NUMBERS)),
    *(("lerp", [list, weight], {}) for weight in (0.1, NUMBERS, list)),
    ("maximum", [list], {}),
    ("sqrt", [], {}),
    ("neg", [], {}),
]


def called(name, others, options, device, dtypes):
    torch.manual_seed(0)

    def operand(kind):
        if kind is list:
            pairs = zip(SHAPES, dtypes, strict=True)
            return [(torch.rand(shape) + 0.5).to(device, dtype) for shape, dtype in pairs]
        return torch.tensor(1.5).to(device) if kind is torch.Tensor else kind

    first = operand(list)
    first[0] = first[0].t().contiguous().t()
    result = getattr(torch, f"_foreach_{name}")(first, *map(operand, others), **options)
    return first, result


@pytest.mark.parametrize("ending", ["", "_"])
@pytest.mark.parametrize(
    "dtypes", [[torch.float32] * 5, [torch.float16] * 5, [torch.float32] * 4 + [torch.float64]]
)
@pytest.mark.parametrize(("name", "others", "options"), CALLS)
def test_a_list_gives_what_its_tensors_would(name, others, options, dtypes, ending):
    with kr.use_backend("cpu"), kr.fallback("error"):
        found = called(name + ending, others, options, "kernelry", dtypes)
    expected = called(name + ending, others, options, "cpu", dtypes)
    loose = {"rtol": 4e-3, "atol": 4e-3} if torch.float16 in dtypes else {}
    torch.testing.assert_close(found, expected, check_device=False, check_stride=True, **loose)


def test_a_change_in_place_is_known_to_autograd():
    tensors = [torch.ones(2, device="kernelry") for _ in range(4)]
    product = tensors[0] * torch.ones(2, device="kernelry", requires_grad=True)
    torch._foreach_mul_(tensors, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_step_of_adam_launches_fewer_kernels_than_it_has_parameters_and_operators(need_backend):
    with kr.use_backend(need_backend("opencl")):
        weights = [torch.ones(8, device="kernelry", requires_grad=True) for _ in range(16)]
        optimizer = torch.optim.AdamW(weights, 0.1, weight_decay=0)
        for each in weights:
            each.grad = torch.rand_like(each) + 1
        optimizer.step()
        launches = kr.profile(optimizer.step).kernels
    assert len(launches) < 2 * len(weights)
    torch.testing.assert_close(weights[5].cpu(), torch.full((8,), 0.8))


@pytest.mark.parametrize("name", ["cpu", "opencl"])
def test_a_change_in_place_reaches_views_but_not_copies(name, need_backend):
    def changed(device):
        whole = torch.arange(24.0).view(6, 4).to(device)
        tensors = [whole[0].clone(), whole[1], whole[2:4].clone().t(), whole[5].clone()]
        tensors.append(tensors[0].clone())
        seen = []
        for step in range(3):
            seen += tensors[0].clone(), copy.deepcopy(tensors[3]), tensors[2][1]
            torch._foreach_mul_(tensors, step + 1.5)
            torch._foreach_add_(tensors, tensors, alpha=0.5)
        return [whole, *tensors, *seen]

    with kr.use_backend(need_backend(name)), kr.fallback("error"):
        torch.testing.assert_close(changed("kernelry"), changed("cpu"), check_device=False)


def test_a_change_in_place_takes_no_more_memory(need_backend):
    with kr.use_backend(need_backend("opencl")):
        tensors = [torch.full((4096,), 1.0 + at, device="kernelry") for at in range(4)]
        torch.kernelry.reset_peak_memory_stats()
        before = torch.kernelry.max_memory_allocated()
        torch._foreach_mul_(tensors, 2.0)
        assert torch.kernelry.max_memory_allocated() - before < tensors[0].nbytes
    assert [x[7].item() for x in tensors] == [2, 4, 6, 8]
