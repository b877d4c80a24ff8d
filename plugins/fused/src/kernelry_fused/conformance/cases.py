"""The calls that the kit makes. Their sizes straddle the kernels' tiles and workgroups."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelry_fused.conformance import (
    attention,
    convolution,
    generation,
    linear,
    quantized,
    references,
)
from kernelry_fused.conformance.inputs import HALF, KEY, WIDE, int32

if TYPE_CHECKING:
    from kernelry_conformance import Kit

# Less than one lost term makes of an exact sum of 66,000.
_ONE_TERM = {"float32": (4e-6, 0.0)}


def _signs(kit: "Kit", size: int) -> Any:
    return kit.values([1, -1]).then(lambda pair: np.resize(pair, size))


def add_cases(kit: "Kit") -> None:
    """Adds the references and cases of every kernel of this plugin."""
    for add in _norms, _channel_norms, _activations, _gates, _embeddings, _losses, _updates:
        add(kit)
    attention.add_cases(kit)
    convolution.add_cases(kit)
    linear.add_cases(kit)
    quantized.add_cases(kit)
    generation.add_cases(kit)


def _norms(kit: "Kit") -> None:
    normal = kit.normal
    for name, norm in ("RMSNorm", references.rms_norm), ("LayerNorm", references.layer_norm):
        cases = kit.kernel(name, norm).add(normal(2, 3, 37), normal(37))
        cases.add(normal(3, 300), normal(300), epsilon=0.1).add(normal(0, 5), normal(5))
        cases.using(gradient=False).add(normal(2, 9000), normal(9000))
        cases.using(gradient=False).add(normal(1031, 136), normal(136), epsilon=0.0)
        exact = cases.using(gradient=False, dtypes=["float32"], tolerance=_ONE_TERM)
        exact.add(_signs(kit, 66000), _signs(kit, 66000), epsilon=0.0)
        cases.refuses(normal(2, 3), normal(2)).refuses(normal(3), normal(3), epsilon=-1.0)
        backward = kit.kernel(
            f"{name}Grad", partial(references.norm_grad, centred=name == "LayerNorm")
        )
        backward.add(normal(2, 5), normal(2, 5), normal(5))
        backward.using(gradient=False).add(normal(1031, 3), normal(1031, 3), normal(3), epsilon=0.1)
        backward.using(gradient=False).add(*[normal(4099, 8)] * 2, normal(8), epsilon=0.0)
        backward.refuses(normal(1, 5), normal(2, 5), normal(5))
    layer_norm = kit.kernel("LayerNorm", references.layer_norm)
    layer_norm.add(kit.uniform(3, 37, low=20, high=24), normal(37), normal(37))
    far = layer_norm.using(gradient=False).add(kit.values(np.full((2, 768), 1234.567)), normal(768))
    far.add(kit.uniform(3, 768, low=50000, high=50100), normal(768))
    saving = kit.kernel("kernelry.NormWithStatistics", references.norm_with_statistics, dtypes=WIDE)
    for cases in saving, saving.using(dtypes=HALF, returns=(None, "float32", "float32")):
        cases.add(normal(2, 3, 37), normal(37), normal(37)).add(normal(0, 5), normal(5))
        cases.add(normal(3, 12), normal(12), epsilon=0.1, centred=False)
        cases.using(gradient=False).add(normal(1031, 136), normal(136), normal(136))
        cases.using(gradient=False).add(normal(2, 8201), normal(8201), normal(8201))
    saving.refuses(normal(2, 3), normal(2))
    saved = kit.kernel("kernelry.NormWithStatisticsGrad", references.norm_with_statistics_grad)
    saved.add(*[normal(2, 3, 5)] * 2, normal(5), normal(2, 3), normal(2, 3))
    saved.using(gradient=False).add(normal(1031, 8), normal(1031, 8), normal(8), normal(1031))
    saved.refuses(normal(2, 5), normal(2, 5), normal(5), normal(5))


def _channel_norms(kit: "Kit") -> None:
    normal = kit.normal
    group_norm = kit.kernel("kernelry.GroupNorm", references.group_norm)
    batch_norm = kit.kernel(
        "kernelry.BatchNormTraining", references.batch_norm_training, dtypes=WIDE
    )
    half = batch_norm.using(dtypes=HALF, returns=(None, "float32", "float32"))
    norms: list[tuple[str, list[Any], dict[str, int]]] = [
        ("kernelry.GroupNorm", [group_norm], {"groups": 2}),
        ("kernelry.BatchNormTraining", [batch_norm, half], {}),
    ]
    for name, forms, attrs in norms:
        for cases in forms:
            cases.add(normal(2, 3, 2, 6), normal(6), normal(6), **attrs)
            cases.add(normal(3, 4, 5), None, normal(4), channel_axis=1, epsilon=0.1, **attrs)
            cases.add(normal(5, 8), normal(8), **attrs)
            large = cases.using(gradient=False).add(normal(3, 4, 5001), channel_axis=1, **attrs)
            large.add(kit.uniform(2, 700, 4, low=200, high=201), **attrs)
        first = forms[0].using(gradient=False)
        first.add(
            kit.uniform(9, 2, 500, low=200, high=201), normal(2), normal(2), channel_axis=1, **attrs
        )
        forms[0].refuses(normal(2, 4), normal(2), **attrs).refuses(normal(4), **attrs)
        forms[0].refuses(normal(2, 0, 4), **attrs).refuses(normal(2, 4), channel_axis=2, **attrs)
        backward = kit.kernel(f"{name}Grad", references.channel_norm_grad, dtypes=WIDE)
        for cases in backward, backward.using(dtypes=HALF, returns=(None, "float32", "float32")):
            cases.add(normal(2, 3, 4), normal(2, 3, 4), normal(4), **attrs)
            far = kit.uniform(2, 4, 33, low=200, high=208)
            cases.using(gradient=False).add(normal(2, 4, 33), far, channel_axis=1, **attrs)
        long = backward.using(gradient=False, dtypes=["float32"])
        long.add(normal(9, 2, 500), normal(9, 2, 500), normal(2), channel_axis=1, **attrs)
        backward.refuses(normal(3, 4), normal(2, 4), **attrs)
    group_norm.using(second_gradient=False).add(normal(2, 7, 7, 64), normal(64), groups=32)
    group_norm.add(normal(0, 3, 4), groups=4).refuses(normal(2, 4), groups=3)
    group_norm.refuses(normal(2, 4), groups=2, channel_axis=0)


def _gates(kit: "Kit") -> None:
    normal, far = kit.normal, kit.values([-6e4, -100, -9, 0, 9, 100, 6e4, np.nan])
    for name, reference, dy in (
        ("kernelry.Silu", references.silu, 0),
        ("kernelry.SiluGrad", references.silu_grad, 1),
    ):
        cases = kit.kernel(name, reference).add(*[normal(3, 43)] * dy, normal(3, 43, scale=2))
        cases.using(gradient=False).add(*[normal(8)] * dy, far)
        cases.refuses(*[normal(1)] * dy, int32([1]))
    forward = kit.kernel("kernelry.GatedActivation", references.gated)
    backward = kit.kernel("kernelry.GatedActivationGrad", references.gated_grad)
    for activation in references.ACTIVATIONS:
        forward.add(normal(3, 43, scale=2), normal(3, 43), activation=activation)
        backward.add(normal(3, 5), normal(3, 5, scale=2), normal(3, 5), activation=activation)
    forward.using(gradient=False).add(far, kit.uniform(8))
    forward.refuses(normal(3), normal(2)).refuses(normal(3), normal(3), activation="tanh")


def _activations(kit: "Kit") -> None:
    normal, far = kit.normal, kit.values([-6e4, -50, -9, 0, 9, 50, 6e4])
    for name, reference, dy in ("Gelu", references.gelu, 0), ("GeluGrad", references.gelu_grad, 1):
        cases = kit.kernel(name, reference)
        for approximate in True, False:
            cases.add(*[normal(3, 43)] * dy, normal(3, 43, scale=2), approximate=approximate)
            cases.using(gradient=False).add(*[normal(7)] * dy, far, approximate=approximate)
        cases.using(gradient=False).add(*[normal(2)] * dy, kit.values([np.nan, 1]))
    product = kit.kernel("MatMulGelu", references.matmul_gelu)
    product.add(normal(2, 3, 5), normal(5, 7), normal(7)).refuses(normal(3, 5), normal(4, 7))
    product.add(normal(3, 5), normal(5, 7), approximate=False)

    dropout = kit.kernel("Dropout", references.dropout).add(normal(3, 43), KEY, rate=0.3)
    dropout.add(normal(9), KEY, rate=0.0).add(normal(9), KEY, kit.indices(9, below=2**31 - 1))
    dropout.refuses(normal(9), KEY, rate=1.0)

    softmax = kit.kernel("MaskedSoftmax", references.masked_softmax)
    softmax.add(normal(2, 3, 37), normal(3, 37).astype(bool), scale=0.5)
    softmax.add(normal(2, 3, 5), causal=True).add(normal(5, 3), causal=True).add(normal(2, 300))
    softmax.add(normal(2, 4), np.array([[True], [False]]))
    softmax.refuses(normal(2, 4), np.ones(3, bool)).refuses(normal(4), causal=True)
    softmax.refuses(normal(4), scale=np.inf)


def _embeddings(kit: "Kit") -> None:
    normal, ids, strays = kit.normal, kit.indices(2, 9, below=5), int32([4, -1, 5, 4])
    lookup = kit.kernel("Embedding", references.embedding)
    lookup.add(normal(5, 3), ids).add(normal(5, 3), strays).refuses(normal(5), ids)
    backward = kit.kernel("EmbeddingGrad", references.embedding_grad)
    backward.add(normal(2, 9, 3), ids, rows=7).add(normal(4, 3), strays, rows=5)
    backward.using(gradient=False).add(normal(777, 5), kit.indices(777, below=11), rows=11)
    backward.using(gradient=False).add(normal(2, 3, 8), int32([[4, -1, 12], [4, 11, 4]]), rows=12)
    backward.add(normal(0, 3), int32([]), rows=2)

    rotary = kit.kernel("RotaryEmbedding", references.rotary_embedding)
    rotary.add(normal(2, 5, 3, 6), int32(7), heads=2).add(normal(1, 3, 2, 4))
    rotary.add(normal(1, 3, 2, 4), base=50.0, inverse=True).refuses(normal(1, 3, 2, 5))

    pairs = kit.kernel("kernelry.RotatePairs", references.rotate_pairs)
    for interleaved in False, True:
        positions = kit.indices(2, 1, 5, below=9)
        pairs.add(normal(2, 3, 5, 6), kit.uniform(3), positions, interleaved=interleaved)
        pairs.add(normal(3, 7), kit.uniform(2), int32([0, -2, 5]), interleaved=interleaved)
    pairs.using(gradient=False).add(normal(2, 4), kit.values([1, 2**-7]), int32([131071, 4096]))
    pairs.add(normal(0, 2), kit.uniform(1), int32(1))
    pairs.refuses(normal(3, 4), normal(3), int32(0)).refuses(normal(3, 4), normal(2), int32([0, 1]))


def _losses(kit: "Kit") -> None:
    forward = kit.kernel("SparseSoftmaxCrossEntropy", references.cross_entropy, dtypes=WIDE)
    backward = kit.kernel("SparseSoftmaxCrossEntropyGrad", references.cross_entropy_grad)
    labels = int32([[0, -100, 36], [5, 5, -100]])
    calls: list[tuple[Any, references.Array, dict[str, float]]] = [
        (kit.normal(2, 3, 37), labels, {}),
        (kit.normal(2, 3, 37), labels, {"label_smoothing": 0.1}),
        (kit.normal(3, 300, scale=3), int32([299, 0, 300]), {"ignored_label": 0}),
    ]
    for logits, given, attrs in calls:
        forward.add(logits, given, **attrs)
        backward.add(kit.normal(*given.shape), logits, given, **attrs)
    for classes in 2051, 16388:
        long = kit.normal(2, classes, scale=3), int32([classes - 1, 7])
        forward.using(gradient=False, derive=False).add(*long)
        backward.using(gradient=False, derive=False).add(kit.normal(2), *long)
    extreme = kit.values([[900, -np.inf, 898], [-900, -901, -np.inf]])
    forward.using(gradient=False).add(extreme, int32([2, 0]))
    forward.using(dtypes=HALF, returns=("float32",)).add(kit.normal(2, 3, 37), labels)
    forward.refuses(kit.normal(3, 37), labels)
    forward.refuses(kit.normal(2, 3, 37), labels, ignored_label=2**31)


def _updates(kit: "Kit") -> None:
    normal = kit.normal
    norm = kit.kernel("GlobalNorm", references.global_norm, dtypes=WIDE)
    norm.add([normal(3, 5), normal(), normal(0)])
    norm.using(gradient=False).add([normal(5000), *(normal(size) for size in range(20))])
    norm.using(gradient=False, dtypes=["float32"], tolerance=_ONE_TERM).add([_signs(kit, 66000)])
    norm.using(dtypes=HALF, returns=("float32",), gradient=False).add([normal(99, scale=500)])

    clip = kit.kernel("ClipByNorm", references.clip_by_norm)
    clip.add(normal(3, 5), kit.values(4.0), max_norm=1.5)
    clip.add(normal(3, 5), kit.values(0.5), max_norm=1.5)

    adamw = kit.kernel("AdamWUpdate", references.adamw_update)
    state = normal(3, 43), normal(3, 43), normal(3, 43), kit.uniform(3, 43, low=0.5)
    adamw.add(*state, kit.values([0.1, 3, 0.5]), weight_decay=0.1)
    plain = adamw.using(gradient=False)
    plain.add(*state, kit.values([0.1, 1, 1]), beta1=0.0, beta2=0.5, epsilon=0.01)
    plain.add(state[0], kit.extremes(3, 43), *state[2:], kit.values([0.1, 0, 0]))
    plain.add(*[normal(2051)] * 3, kit.uniform(2051, low=0.5), kit.values([0.1, 2, 1]))
    adamw.refuses(*state, kit.values([0.1, 1, 1]), beta2=1.0)

    update = kit.kernel("kernelry.UpdateElements", references.update_elements)
    x, a, b = normal(3, 43), normal(3, 43), kit.uniform(3, 43, low=0.5)
    update.add(x, [a, b], kit.values([-0.3]), formula="addcdiv")
    plain = update.using(gradient=False)
    plain.add(normal(2051), [normal(2051)], kit.values([0.75]), formula="lerp")
    plain.add(x, [], kit.values([0.5, 3]), formula="sub").add(x, [b], formula="div")
    plain.add(x, [a, b], kit.values([2]), formula="addcmul").add(x, [a], formula="add")
    plain.add(normal(), [], kit.values([0.9]), formula="mul")
    update.refuses(x, [a, b], formula="mul").refuses(x, [normal(43)], formula="add")
