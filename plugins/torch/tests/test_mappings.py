"""What PyTorch's operator database cannot show: distributions, rounding and the fused forms."""

import copy

import pytest
from scipy import stats

import kernelry as kr

torch = pytest.importorskip("torch")
pytest.importorskip("kernelry_torch")

DEVICE = "kernelry"
COUNT = 20_000
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True, params=["cpu", "webgpu"])
def active(request, need_backend):
    torch.manual_seed(0)
    with kr.use_backend(need_backend(request.param)), kr.fallback("error"):
        yield


def assert_matches(function, *inputs, **tolerances):
    found = function(*(x.to(DEVICE) for x in inputs))
    options = {"check_device": False, "equal_nan": True, **tolerances}
    torch.testing.assert_close(found, function(*inputs), **options)


CONTINUOUS = {
    "rand": (torch.rand_like, stats.uniform()),
    "randn": (torch.randn_like, stats.norm()),
    "uniform": (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
    "normal": (lambda x: x.normal_(1, 2), stats.norm(1, 2)),
    "normal of tensors": (lambda x: torch.normal(x + 1, x + 2), stats.norm(1, 2)),
    "exponential": (lambda x: x.exponential_(4), stats.expon(0, 0.25)),
    "cauchy": (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal": (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
    "trunc_normal": (nn.init.trunc_normal_, stats.truncnorm(-2, 2)),
    "rrelu": (lambda x: -functional.rrelu(x - 1, 0.1, 0.4, True), stats.uniform(0.1, 0.3)),
    "long integers": (lambda x: x.long().random_(-(2**40), 2**40), stats.uniform(-(2**40), 2**41)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_real_draws_follow_their_distribution(name):
    draw, distribution = CONTINUOUS[name]
    drawn = draw(torch.zeros(COUNT, device=DEVICE)).cpu().double().numpy()
    assert stats.kstest(drawn, distribution.cdf).pvalue > 1e-3


def classes(x):
    return x.new_tensor([1.0, 0.0, 3.0, 4.0])


DISCRETE = {
    "bernoulli": (lambda x: x.bernoulli_(0.2), [8, 2]),
    "bernoulli of a tensor": (lambda x: torch.bernoulli(x + 0.7), [3, 7]),
    "randint": (lambda x: torch.randint(2, 5, x.shape, device=DEVICE), [0, 0, 1, 1, 1]),
    "random": (lambda x: x.random_(3), [1, 1, 1]),
    "geometric": (lambda x: x.geometric_(0.5).clamp(max=3), [0, 2, 1, 1]),
    "dropout": (lambda x: functional.dropout(x + 1.5, 0.25).round(), [1, 0, 3]),
    "multinomial": (lambda x: classes(x).multinomial(COUNT, True), [1, 0, 3, 4]),
    "first of two": (lambda x: classes(x).expand(COUNT, 4).multinomial(2)[:, 0], [1, 0, 3, 4]),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_whole_draws_follow_their_distribution(name):
    draw, weights = DISCRETE[name]
    counts = draw(torch.zeros(COUNT, device=DEVICE)).cpu().long().bincount()
    expected = torch.tensor(weights, dtype=torch.float64) * COUNT / sum(weights)
    assert (counts > 0).tolist() == (expected > 0).tolist()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_draws_without_replacement_repeat_nothing():
    for drawn in torch.randperm(50, device=DEVICE), torch.ones(50, device=DEVICE).multinomial(50):
        assert drawn.tolist() != sorted(drawn.tolist()) == list(range(50))


def test_dropout_sends_gradients_through_the_elements_that_it_kept():
    x = torch.ones(500, device=DEVICE, requires_grad=True)
    y, mask = torch.native_dropout(x, 0.5, True)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == (mask * 2.0).tolist()


def test_attention_drops_the_same_weights_in_both_directions():
    q, k = (torch.randn(2, 2, 6, 8, device=DEVICE) for _ in range(2))
    v = torch.eye(6, 8, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_()
    weights = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    weights.sum().backward()
    assert 0.3 < (weights[..., :6] == 0).float().mean().item() < 0.7
    torch.testing.assert_close(v.grad[..., 0].cpu(), weights[..., :6].sum(-2).cpu())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_is_not_rounded_to_16_bits(dtype):
    x = torch.tensor([60000.0, -3.0, 1e-3], dtype=dtype)
    assert_matches(lambda x, scale: (x / scale, x * (1 / scale)), x, torch.tensor(65536.0))
    assert_matches(lambda x: (x / 70000, x * 1e-8, x * 0.999, x.lerp(-x, 0.4)), x, rtol=0, atol=0)


def test_long_integers_keep_all_their_bits():
    def program(x):
        divided = x // 7, x % 7, x.fmod(7), x.div(-7, rounding_mode="trunc")
        return *divided, x + 1, x.sum(), x.cumsum(0), *x.sort(), x.max(), x == 2**60 + 1

    assert_matches(program, torch.tensor([2**60 + 1, -(2**59) - 3, 2**60, 5]))


def test_the_mean_loss_of_more_labels_than_float16_counts_has_a_gradient():
    scores = torch.zeros(70_000, 2, dtype=torch.float16, device=DEVICE, requires_grad=True)
    labels = torch.zeros(70_000, dtype=torch.long, device=DEVICE)
    (functional.nll_loss(scores, labels) * 700).backward()
    assert scores.grad[-1].tolist() == pytest.approx([-0.01, 0], rel=1e-3)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_a_recurrent_layer_and_its_gradients_match(layer, bias):
    network = layer(3, 4, num_layers=2, bias=bias, bidirectional=True)

    def program(x):
        placed = copy.deepcopy(network).to(x.device)
        y = placed(x)[0]
        return y, torch.autograd.grad(y.square().sum(), list(placed.parameters()))

    assert_matches(program, torch.randn(3, 2, 3))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        ("AdamW", {"betas": (0.0, 0.999)}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2}),
        ("SGD", {}),
    ],
)
def test_a_fused_optimiser_follows_a_schedule_and_skips_an_overflow(name, options):
    def program(x):
        weights = [x.clone().requires_grad_(), x[0, 0].clone().requires_grad_()]
        optimiser = getattr(torch.optim, name)(weights, lr=0.1, fused=True, **options)
        scaler = torch.amp.GradScaler(x.device.type, growth_interval=2)
        for step in range(10):
            optimiser.zero_grad()
            optimiser.param_groups[0]["lr"] = 0.1 / (step + 1)
            loss = sum(each.sin().sum() for each in weights) * (torch.inf if step == 2 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
        return weights, scaler.get_scale()

    assert_matches(program, torch.randn(3, 4))


def test_batch_norm_keeps_a_cumulative_average():
    def program(batches):
        layer = nn.BatchNorm1d(3, momentum=None, device=batches.device)
        return [layer(x) for x in batches], layer.running_mean, layer.running_var

    assert_matches(program, torch.randn(10, 4, 3))


SPECIAL = "erfc", "erfcx", "gammaln", "digamma", "i0e", "i1e", "log_ndtr", "erfinv", "ndtri"


@pytest.mark.parametrize("name", SPECIAL)
def test_a_special_function_holds_over_its_whole_range(name):
    edges = torch.tensor([0, 1, 2, -1, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-9.1, 9, 999), torch.logspace(-18, 18, 99), edges])
    function = getattr(torch.special, name)
    found, exact = function(x.to(DEVICE)).cpu(), function(x.double()).float()
    torch.testing.assert_close(found, exact, rtol=2e-5, atol=2e-6, equal_nan=True)


def test_what_a_mapping_declines_reaches_the_host():
    image, kernel = torch.randint(9, (1, 2, 5)), torch.randint(9, (3, 2, 2))
    with pytest.raises(kr.MissingKernelError, match="for real floats"):
        functional.conv1d(image.to(DEVICE), kernel.to(DEVICE))
    with kr.fallback("allow"):
        assert_matches(functional.conv1d, image, kernel)


def test_the_determinant_of_a_strided_matrix_has_its_gradient():
    def program(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(x[:, ::2].det(), x)

    with kr.fallback("allow"):
        assert_matches(program, torch.randn(3, 6))


@pytest.mark.parametrize("rank", [2, 3])
def test_fractional_pooling_matches_for_the_same_draws(rank):
    pool = getattr(functional, f"fractional_max_pool{rank}d")

    def program(x, draws):
        return pool(x, 2, (3, 5, 4)[:rank], return_indices=True, _random_samples=draws)

    assert_matches(program, torch.randn(2, 3, *(9, 11, 8)[:rank]), torch.rand(2, 3, rank))


def test_a_float_wraps_around_into_a_short_integer():
    assert_matches(lambda x: (x.byte(), x.char(), x.short()), torch.tensor([-1.5, 300.0, 40000.0]))


TAKING_A_NUMBER = {
    "clamp": lambda x, n: x.clamp(max=n),
    "clamp_min": lambda x, n: x.clamp_min(n),
    "clamp_max": lambda x, n: x.clamp_max(n),
    "hardtanh": lambda x, n: functional.hardtanh(x, 0, abs(n)),
    "threshold": lambda x, n: functional.threshold(x, 1, n),
    "full": torch.full_like,
    "fill": lambda x, n: x.clone().fill_(n),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "index_fill": lambda x, n: x.index_fill(0, x[:1].long(), n),
    "scatter": lambda x, n: x.scatter(0, x[:1].long(), n),
    "where": lambda x, n: torch.where(x > 1, x, n),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "power": torch.pow,
    "sum": torch.add,
    "comparison": torch.lt,
}


@pytest.mark.parametrize("name", TAKING_A_NUMBER)
def test_a_number_past_an_integer_dtype_wraps_or_is_refused_as_in_pytorch(name):
    function, x = TAKING_A_NUMBER[name], torch.tensor([1, 2, 3], dtype=torch.uint8)
    for number in (255, 300, -1, -300):
        try:
            expected = function(x, number)
        except RuntimeError:
            with pytest.raises(RuntimeError, match=r"without overflow|negative integer powers"):
                function(x.to(DEVICE), number)
        else:
            assert function(x.to(DEVICE), number).tolist() == expected.tolist()


def test_a_number_may_stand_for_a_tensor_in_a_decomposition():
    assert_matches(lambda x: (x.xlogy(3.5), torch.xlogy(2, x), x.long().xlogy(2)), torch.rand(4))


def test_the_margin_losses_of_a_lone_sample_have_no_axis():
    def program(x, labels):
        single = functional.multi_margin_loss(x, labels[0], reduction="none")
        return single, functional.multilabel_margin_loss(x, labels, reduction="none")

    assert_matches(program, torch.randn(3), torch.tensor([2, 0, -1]))
