"""What libraries of models take for granted on a GPU."""

import copy

import pytest

import kernelry as kr

torch = pytest.importorskip("torch")
pytest.importorskip("kernelry_torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def on_cpu():
    torch.manual_seed(0)
    with kr.use_backend("cpu"), kr.fallback("error"):
        yield


def test_moving_a_model_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    expected = weight.tolist()
    for device in "kernelry", "cpu", "kernelry":
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert (weight.device.type, weight.tolist()) == (device, expected)
        model(torch.ones(2, device=device)).sum().backward()
        assert weight.grad.device.type == device


def test_torch_accelerator_tells_the_memory():
    before = torch.accelerator.memory_allocated()
    kept = torch.rand(1000, device="kernelry")
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_allocated() - before >= kept.nbytes
    assert torch.accelerator.max_memory_allocated() >= torch.accelerator.memory_allocated()


def attention(x, weight, bias):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    mask = torch.ones(5, 5, dtype=torch.bool, device=x.device).tril()
    shared = heads[:, :1]
    return functional.scaled_dot_product_attention(heads, shared, shared, mask, enable_gqa=True)


LAYERS = {
    "linear": (functional.linear, None),
    "linear of a transpose": (lambda x, w, b: functional.linear(x, w.t()), ["BatchMatMul"]),
    "layer norm": (lambda x, w, b: functional.layer_norm(x, (8,), b, b), ["LayerNorm"]),
    "attention": (attention, None),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LAYERS)
def test_inference_takes_layers_whole(name, mode):
    (layer, kernels), given = LAYERS[name], [torch.randn(x) for x in ((3, 5, 8), (8, 8), (8,))]
    with mode():
        seen = kr.profile(layer, *(x.to("kernelry") for x in given))
    torch.testing.assert_close(seen.result, layer(*given), check_device=False, check_stride=True)
    names = [each.kernel for each in seen.kernels]
    assert names == kernels if kernels else "Transpose" not in names


def test_a_linear_layer_keeps_its_forward_derivative():
    x, weight = torch.randn(3, 4).to("kernelry"), torch.randn(2, 4).to("kernelry")
    y, tangent = torch.func.jvp(lambda x: functional.linear(x, weight), (x,), (x,))
    torch.testing.assert_close(tangent.cpu(), y.cpu())


def test_torch_accelerator_waits_for_the_backend(monkeypatch):
    waits = []
    monkeypatch.setattr(kr, "synchronize", lambda: waits.append(1))
    torch.accelerator.synchronize()
    assert waits == [1]


@pytest.mark.parametrize("backend", ["cpu", "webgpu"])
@pytest.mark.parametrize("module", [torch.accelerator, torch.kernelry], ids=["any", "ours"])
def test_the_peak_of_memory_starts_again(module, backend, need_backend):
    with kr.use_backend(need_backend(backend)):
        size = torch.ones(1 << 20).to("kernelry").nbytes
        before = module.max_memory_allocated()
        module.reset_peak_memory_stats()
        assert module.memory_allocated() <= module.max_memory_allocated() <= before - size


def test_a_lazy_module_moves_before_it_has_shapes():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).to("kernelry")
    x = torch.randn(4, 5)
    found = model(x.to("kernelry"))
    assert model[0].weight.device.type == "kernelry"
    torch.testing.assert_close(found.cpu(), model.cpu()(x), rtol=1e-4, atol=1e-4)


def test_a_generator_may_be_made_for_the_device():
    made = [torch.Generator(device="kernelry").manual_seed(seed) for seed in (1, 1, 2)]
    first, same, other = (torch.rand(8, device="kernelry", generator=x).tolist() for x in made)
    assert first == same != other
    assert all(isinstance(x, torch.Generator) for x in (made[0], torch.default_generator))


@pytest.mark.parametrize("way", ["device", "compiled"])
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_an_encoder_in_evaluation_stays_on_the_device(options, way):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=not options).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    device = "kernelry" if way == "device" else "cpu"
    ours = copy.deepcopy(model).to(device)
    if way == "compiled":
        ours.compile(backend="kernelry")
    for masks in {"src_key_padding_mask": padding}, {"mask": torch.ones(4, 4).triu(1) > 0}:
        with torch.no_grad():
            found = ours(x.to(device), **{name: m.to(device) for name, m in masks.items()})
            torch.testing.assert_close(found.cpu()[~padding], model(x, **masks)[~padding])


@pytest.mark.parametrize("options", [{}, {"average_attn_weights": False}, {"need_weights": False}])
def test_multihead_attention_in_evaluation_stays_on_the_device(options):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 4, 8)
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        expected = layer(x, x, x, padding, **options)
        x = x.to("kernelry")
        found = layer.to("kernelry")(x, x, x, padding.to("kernelry"), **options)
    torch.testing.assert_close(found, expected, check_device=False)


def energy(q):
    return functional.scaled_dot_product_attention(q, q, q).square().sum()


def penalty_gradient(q):
    q = q.clone().requires_grad_()
    [slope] = torch.autograd.grad(energy(q), q, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), q)


@pytest.mark.parametrize(
    "derivative",
    [
        penalty_gradient,
        lambda q: torch.func.jvp(energy, (q,), (q,)),
        lambda q: torch.vmap(torch.func.grad(energy))(q[:, None]),
    ],
    ids=["second", "forward", "per sample"],
)
def test_attention_has_every_kind_of_derivative(derivative):
    q = torch.randn(2, 2, 3, 4)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        found, expected = derivative(q.to("kernelry")), derivative(q)
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-4)


def test_a_multivariate_normal_stays_on_the_device():
    root, x = torch.randn(2, 5, 5, requires_grad=True), torch.randn(2, 5)

    def density(device):
        covariance = (root @ root.mT + torch.eye(5)).to(device)
        normal = torch.distributions.MultivariateNormal(torch.zeros(5, device=device), covariance)
        total = normal.log_prob(x.to(device)).sum()
        return total.cpu(), torch.autograd.grad(total, root)

    torch.testing.assert_close(density("kernelry"), density("cpu"))


def test_cholesky_names_the_first_minor_that_is_not_positive():
    matrix = torch.diag(torch.tensor([1.0, 2.0, -1.0, 3.0])).to("kernelry")
    with pytest.raises(torch.linalg.LinAlgError, match="order 3"):
        torch.linalg.cholesky(matrix)
