"""Models from Flax and Equinox, through `accelerate` and through Flax's `dot_general=`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import normal

import jax_nuvec as nv

equinox, linen, nnx, optax = map(
    pytest.importorskip, ("equinox", "flax.linen", "flax.nnx", "optax")
)


@pytest.fixture(autouse=True)
def _true_f32():
    with jax.default_matmul_precision("highest"):
        yield


def assert_same(actual, expected):
    """Both sides round in f32, so each element may be off by a little of its array's largest."""

    def compare(actual, expected):
        if jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
            actual, expected = map(jax.random.key_data, (actual, expected))
        bound = 2.0**-16 * max(np.abs(expected).max(), 1e-2)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, strict=True)

    jax.tree.map(compare, actual, expected)


class Block(linen.Module):
    dot_general: object = None

    @linen.compact
    def __call__(self, x):
        dense = functools.partial(linen.Dense, dot_general=self.dot_general)
        attention = linen.MultiHeadDotProductAttention(2, qkv_dot_general=self.dot_general)
        x += attention(linen.LayerNorm()(x))
        return x + dense(x.shape[-1])(linen.gelu(dense(32)(x)))


@pytest.mark.parametrize("way", ["accelerate", "hook"])
def test_linen(rng, way):
    x = normal(rng, (2, 5, 16))
    params = jax.jit(Block().init)(jax.random.key(0), x)

    def step(block):
        return jax.value_and_grad(lambda params: (block.apply(params, x) ** 2).mean())

    ours = nv.accelerate(step(Block())) if way == "accelerate" else step(Block(nv.dot_general))
    assert_same(jax.jit(ours)(params), jax.jit(step(Block()))(params))
    products = jax.jit(step(Block())).lower(params).as_text().count("dot_general")
    taken = len(nv.explain(ours)(params))
    assert taken == products if way == "accelerate" else 0 < taken < products


class Network(nnx.Module):
    def __init__(self, **options):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(8, 16, rngs=rngs, **options)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.last = nnx.Linear(16, 4, rngs=rngs, **options)

    def __call__(self, x):
        return self.last(self.dropout(nnx.gelu(self.norm(self.first(x)))))


def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def train(step, x, **options):
    model = Network(**options)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, x) for _ in range(3)]
    return losses, jax.tree.leaves(nnx.state((model, optimizer)))


STEPS = {
    "jit outside": nnx.jit(nv.accelerate(train_step)),
    "jit inside": nv.accelerate(nnx.jit(train_step)),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_nnx_training_moves_weights_optimiser_statistics_and_dropout(rng, step):
    x = normal(rng, (6, 8))
    assert_same(train(step, x), train(nnx.jit(train_step), x))
    model = Network()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    assert [record.reason for record in nv.explain(step)(model, optimizer, x)] == [None] * 5


def test_nnx_hook(rng):
    x, step = normal(rng, (6, 8)), nnx.jit(train_step)
    assert_same(train(step, x, dot_general=nv.dot_general), train(step, x))
    assert len(nv.explain(Network.__call__)(Network(dot_general=nv.dot_general), x)) == 2


def test_an_nnx_module_fills_its_kv_cache(rng):
    x = normal(rng, (3, 1, 1, 8))

    def decode(wrap):
        attention = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
        attention.init_cache((1, 4, 8))
        return [wrap(attention)(token) for token in x], attention.cache_index[...]

    assert_same(decode(nv.accelerate), decode(lambda module: module))


def test_nnx_state_that_a_call_adds_arrives(rng):
    def fn(model, x):
        model.hidden = nnx.Intermediate(model.first(x))

    model, x = Network(), normal(rng, (6, 8))
    nv.accelerate(fn)(model, x)
    assert_same(jax.tree.leaves(model.hidden), [model.first(x)])


def test_an_nnx_module_that_does_not_change_may_be_closed_over(rng):
    x, teacher, student = normal(rng, (6, 8)), Network(), Network()
    teacher.eval()
    assert_same(jax.jit(nv.accelerate(teacher))(x), teacher(x))

    def distance(student, teacher):
        return ((student(x) - teacher(x)) ** 2).mean()

    nnx.grad(lambda student: nv.accelerate(distance)(student, teacher))(student)
    assert student.dropout.rngs.count[...] == 1


def test_changing_a_closed_over_nnx_module_raises(rng):
    model = Network()
    with pytest.raises(Exception, match=r"[Cc]annot mutate"):
        nv.accelerate(lambda x: model(x))(normal(rng, (6, 8)))


def test_equinox(rng):
    model = equinox.nn.MLP(8, 4, 16, 2, activation=jax.nn.gelu, key=jax.random.key(0))
    x = normal(rng, (6, 8))

    @equinox.filter_value_and_grad
    def step(model, x):
        return (jax.vmap(model)(x) ** 2).mean()

    assert_same(equinox.filter_jit(nv.accelerate(step))(model, x), step(model, x))
    assert_same(*(jax.tree.leaves(step(module, x)) for module in (nv.accelerate(model), model)))
    assert "tanh" in nv.explain(nv.accelerate(jax.vmap(model)))(x)[0].epilogue
