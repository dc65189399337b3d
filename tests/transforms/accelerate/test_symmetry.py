"""Which products `accelerate` states to be symmetric or Hermitian, and that they are."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import assert_like_float64, bf16, f32, like, normal, normals
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P, lax
from meshes import cpu_mesh

import jax_nuvec as nv
from jax_nuvec.gemm.problem import Symmetry
from jax_nuvec.jaxprs.rewriting import jaxprs_in
from jax_nuvec.ops.dot.primitive import product_p

pytestmark = pytest.mark.usefixtures("true_f32")

c64 = np.dtype(np.complex64)
LETTERS = {None: "-", Symmetry.SYMMETRIC: "S", Symmetry.HERMITIAN: "H"}


def products_in(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive is product_p:
            yield eqn
        for inner in jaxprs_in(eqn.params):
            yield from products_in(inner)


def claims_in(fn, *args):
    """A letter for each product, in the jaxpr's order."""
    products = products_in(jax.make_jaxpr(fn)(*args).jaxpr)
    return "".join(LETTERS[eqn.params["product"].symmetry] for eqn in products)


def sym(x):
    return x + x.mT


def herm(x):
    return x + x.mT.conj()


def squared(x):
    return x @ x


def gram(x):
    return x @ x.mT


def stacked(x, y):
    return jnp.stack([x, y, x, y])


def shifted(x, y):
    """Each pass loses the symmetry of one more carry."""
    carries = (*[sym(x)] * 5, y)
    return lax.fori_loop(0, 9, lambda _, c: (*c[1:], squared(c[0]) + c[-1]), carries)


def while_loop(body, start):
    return lax.while_loop(lambda a: a.sum() < 9, body, start)


def with_other_rules(x, _):
    """Its primal is symmetric only until it is differentiated."""
    function = jax.custom_vjp(sym)
    function.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return squared(function(x))


def in_shards(x, _):
    mesh = cpu_mesh(jax.sharding.AxisType.Auto)
    spec = P(*mesh.axis_names)
    return jax.shard_map(squared, mesh=mesh, in_specs=spec, out_specs=spec)(sym(x))


def twice(x, y):
    call = jax.jit(squared)
    return call(sym(x)), call(y), call(sym(y))


def summed_over_iota(x, axis):
    waves = jnp.cos(x[:, 0, None, None] * lax.broadcasted_iota(f32, (4, 2, 5), axis))
    return jnp.tensordot(waves, jnp.ones((2, 5, 3)))


REAL = {
    "gram": ("SS", lambda x, y: (x @ x.T, x.T @ x)),
    "unrelated": ("--", lambda x, y: (x @ y.T, x @ x)),
    "einsum": ("S-", lambda x, y: [jnp.einsum(f"ik,{b}->ji", x, x) for b in ("jk", "kj")]),
    "batched": ("SS", lambda x, y: squared(gram(stacked(x, y)))),
    "batch crossed": ("-", lambda x, y: jnp.einsum("bik,jbk->bij", *[stacked(x, y)] * 2)),
    "two summed": ("S", lambda x, y: jnp.einsum("bik,bjk->ij", *[stacked(x, y)] * 2)),
    "two free": ("-", lambda x, y: jnp.einsum("bik,cjk->bicj", *[stacked(x, y)] * 2)),
    "slices": ("S-", lambda x, y: (x[:2] @ x[:2].T, x[:2] @ x[2:].T)),
    "reshaped": ("-", lambda x, y: x.reshape(2, 8) @ x.T.reshape(2, 8).T),
    "powers": ("SSS", lambda x, y: (a := gram(x), a @ a, a.T @ a.T)),
    "two symmetric": ("-", lambda x, y: sym(x) @ sym(y)),
    "scalars": ("SSS", lambda x, y: (y[0, 0] * x @ x.T, x @ (x.T / 3), -x @ (x * 2).T)),
    "reciprocal": ("-", lambda x, y: (2 / x) @ x.T),
    "batch scalars": ("S", lambda x, y: y[0, :, None, None] * (s := sym(stacked(x, y))) @ s),
    "scaled along k": ("S", lambda x, y: x * y[0] @ x.T),
    "scaled rows": ("-", lambda x, y: x * y[:, :1] @ x.T),
    "scaled both ways": (
        "S-",
        lambda x, y: (squared(sym(x) * y[0] * y[0][:, None]), squared(sym(x) * y[0])),
    ),
    "shifted by a scalar": ("-", lambda x, y: (x + 1) @ x.T),
    "casts": ("S", lambda x, y: x.astype(bf16) @ x.T.astype(bf16)),
    "one cast": ("-", lambda x, y: x.astype(bf16).astype(f32) @ x.T),
    "scaled before a cast": ("-", lambda x, y: jnp.floor(2 * x) @ jnp.floor(x).T),
    "wrapping": ("-", lambda x, y: (99 * (i := x.astype("int8"))).astype(f32) @ i.astype(f32).T),
    "element-wise": ("S", lambda x, y: squared(jnp.tanh(sym(x)) * sym(y) - y.sum())),
    "partly symmetric": ("--", lambda x, y: (squared(sym(x) + y), squared(sym(x) + y[0]))),
    "halves": ("S-", lambda x, y: (squared(x / 2 + x.T / 2), squared(x / 2 + x.T / 3))),
    "antisymmetric": ("-", lambda x, y: squared(jnp.exp(x - x.T))),
    "eye": ("S-", lambda x, y: [squared(sym(x) + jnp.eye(4, k=k)) for k in (0, 1)]),
    "iotas of two lengths": (
        "---",
        lambda x, y: summed_over_iota(x, 1) @ summed_over_iota(x, 2).T,
    ),
    "triangle": ("-", lambda x, y: squared(jnp.tril(sym(x)))),
    "where": ("S-", lambda x, y: [squared(jnp.where(m > 0, sym(x), 0)) for m in (sym(y), y)]),
    "clip": ("S", lambda x, y: squared(jnp.clip(sym(x), -1, 1))),
    "our product": ("-S--", lambda x, y: [squared(nv.matmul(x, b.T)) for b in (x, y)]),
    "our epilogue": ("-S--", lambda x, y: [squared(nv.gemm(x, x.T, c)) for c in (sym(y), y)]),
    "jit": ("S-S", twice),
    "views into jit": ("S-", lambda x, y: [jax.jit(lambda a, b: a @ b)(x, b) for b in (x.T, x)]),
    "results of jit": (
        "-",
        lambda x, y: (f := jax.jit(jnp.cumsum, static_argnums=1))(x, 0) @ f(y, 0).T,
    ),
    "checkpoint": ("S", lambda x, y: squared(jax.checkpoint(sym)(x))),
    "into checkpoint": ("S", lambda x, y: jax.checkpoint(squared)(sym(x))),
    "cond": ("SS", lambda x, y: squared(lax.cond(y[0, 0] > 0, squared, jnp.sin, sym(x)))),
    "one branch": ("-", lambda x, y: squared(lax.cond(y[0, 0] > 0, sym, jnp.sin, x))),
    "carry": ("SS", lambda x, y: squared(lax.fori_loop(0, 3, lambda _, a: a @ a, sym(x)))),
    "carry loses": (
        "--",
        lambda x, y: squared(lax.fori_loop(0, 3, lambda _, a: a @ a + y, sym(x))),
    ),
    "carry gains": ("--", lambda x, y: squared(lax.fori_loop(0, 3, lambda _, a: sym(a @ a), x))),
    "carries part": (
        "-",
        lambda x, y: lax.fori_loop(0, 3, lambda _, c: (c[0] @ c[1].T, -c[0]), (x, x)),
    ),
    "carries shift": ("-", shifted),
    "sum of grams": (
        "SS",
        lambda x, y: squared(
            lax.scan(lambda a, b: (a + gram(b), b), jnp.zeros((4, 4)), stacked(x, y))[0]
        ),
    ),
    "constant": ("S", lambda x, y: (s := sym(x), lax.scan(lambda a, _: (a + s @ s, a), y, y))),
    "scanned": ("-", lambda x, y: lax.scan(lambda a, b: (a, b @ b), sym(x), stacked(x, y))),
    "while": (
        "S-",
        lambda x, y: [while_loop(lambda a, s=s: a @ a + s, sym(x)) for s in (sym(y), y)],
    ),
    "polar": (
        "S-",
        lambda x, y: lax.fori_loop(0, 3, lambda _, x: 1.5 * x - 0.5 * x @ (x.T @ x), x),
    ),
    "custom rule": ("-", with_other_rules),
    "shards": ("-", in_shards),
}
COMPLEX = {
    "grams": ("HHS", lambda z, x: (z @ z.conj().T, z.T.conj() @ z, z @ z.T)),
    "powers": ("HS-", lambda z, x: (h := herm(z), h @ h, h @ h.T, h @ sym(z))),
    "symmetric": ("SH", lambda z, x: (s := sym(z), s @ s, s @ s.conj())),
    "real scalars": ("HH", lambda z, x: (h := herm(z), 2 * h @ h, h @ (h / x[0, 0]))),
    "complex scalars": ("--", lambda z, x: (h := herm(z), 2j * h @ h, h @ (h / z[0, 0]))),
    "scaled first": ("H", lambda z, x: (w := z * z[0, 0]) @ w.conj().T),
    "functions": ("H-", lambda z, x: [squared(f(herm(z))) for f in (jnp.exp, jnp.sqrt)]),
    "parts": ("SS-", lambda z, x: [squared(f(herm(z))) for f in (jnp.real, jnp.abs, jnp.imag)]),
    "shifted": ("H-", lambda z, x: [squared(herm(z) + c * jnp.eye(4)) for c in (1, 1j)]),
    "real and Hermitian": ("H", lambda z, x: squared(herm(z) * sym(x))),
    "coefficients": ("H", lambda z, x: x.astype(c64)[0, 1] * (h := herm(z)) @ h),
    "unlike parts": ("-", lambda z, x: lax.complex(2 * z.real, 3 * z.imag) @ z.conj().T),
    "of two parts": ("S", lambda z, x: squared(lax.complex(sym(x), sym(x * x)))),
    "carry": (
        "H-",
        lambda z, x: [lax.fori_loop(0, 3, lambda _, a, c=c: c * (a @ a), herm(z)) for c in (2, 2j)],
    ),
}


@pytest.mark.parametrize("name", REAL)
def test_real_claims(name):
    expected, fn = REAL[name]
    assert claims_in(nv.accelerate(fn), like(4, 4), like(4, 4)) == expected


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_claims(name):
    expected, fn = COMPLEX[name]
    assert claims_in(nv.accelerate(fn), like(4, 4, dtype=c64), like(4, 4)) == expected


def test_rules_are_told_nothing():
    function = jax.custom_jvp(jnp.sin)
    function.defjvp(lambda xs, ts: (jnp.sin(xs[0]), squared(ts[0])))
    ours = nv.accelerate(lambda x: function(sym(x)))
    assert claims_in(lambda x, t: jax.jvp(ours, [x], [t]), like(4, 4), like(4, 4)) == "-"


def test_calls_share_a_jaxpr_unless_a_claim_differs():
    layer = jax.jit(lambda a, b: a @ jnp.tanh(b))
    ours = nv.accelerate(lambda x, y: (layer(x, y), layer(sym(x), x), layer(y, y.T)))
    eqns = jax.make_jaxpr(ours)(like(4, 4), like(4, 4)).eqns
    assert len({id(inner) for eqn in eqns for inner in jaxprs_in(eqn.params)}) == 1


def _python_loop(start, stop, body, carry):
    return functools.reduce(lambda carry, i: body(i, carry), range(start, stop), carry)


# Each takes NumPy or jax.numpy, and two arrays of shape (3, 3, 3).
STEPS = (
    lambda xp, a, b: a.mT,
    lambda xp, a, b: a.conj(),
    lambda xp, a, b: a.transpose(1, 0, 2),
    lambda xp, a, b: sym(a),
    lambda xp, a, b: herm(a),
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b.mT,
    lambda xp, a, b: a * b,
    lambda xp, a, b: -a / (9 + b),
    lambda xp, a, b: a * 1j,
    lambda xp, a, b: a * b[0, 0, 1],
    lambda xp, a, b: a * b[:, :1, :1].real,
    lambda xp, a, b: a * b[:, :1],
    lambda xp, a, b: a * b[:, :1] * b[:, :1].mT,
    lambda xp, a, b: a + b[0],
    lambda xp, a, b: a + xp.eye(3),
    lambda xp, a, b: abs(a) + 0j,
    lambda xp, a, b: a.imag + 0j,
    lambda xp, a, b: b.real - a,
    lambda xp, a, b: a.real + 1j * b.imag if xp is np else lax.complex(a.real, b.imag),
    lambda xp, a, b: xp.tanh(a),
    lambda xp, a, b: xp.floor(a.real + 0.3) + b,
    lambda xp, a, b: xp.where(a.real > 0.1, b, 0),
)
OPERANDS = (
    lambda a, b: (a, a),
    lambda a, b: (a, a.mT),
    lambda a, b: (a, a.mT.conj()),
    lambda a, b: (a, b),
    lambda a, b: (a, b.mT),
    lambda a, b: (a.conj(), b.mT),
)


def _programs(inner):
    kinds = [st.tuples(st.just("step"), st.sampled_from(STEPS))] * 4
    kinds += [st.tuples(st.just("product"), st.sampled_from(OPERANDS))] * 2
    kinds += (
        [st.tuples(st.sampled_from(["jit", "cond", "loop"]), inner)] if inner is not None else []
    )
    kind = st.sampled_from(kinds).flatmap(lambda x: x)
    return st.lists(st.tuples(kind, st.integers(1, 2), st.integers(1, 3)), min_size=2, max_size=5)


def _run(program, how, name, *values):
    """Gives its last two values. Each product is named by its place in the program."""
    values = list(values)
    for place, ((kind, detail), i, j) in enumerate(program):
        a, b, here = values[-i], values[-min(j, len(values))], f"{name}_{place}"
        body = functools.partial(_run, detail, how, here)
        if kind == "step":
            values.append(detail(how.xp, a, b))
        elif kind == "product":
            values.append(how.multiply(here, *detail(a, b)) / 3)
        elif kind == "jit":
            values += how.jit(body)(a, b)
        elif kind == "cond":
            values += how.cond(a[0, 0, 1].real > 0, body, lambda a, b: (b, a), a, b)
        else:
            values += how.loop(0, 3, lambda _, pair, body=body: body(*pair), (a, b))
    return tuple(values[-2:])


@settings(max_examples=100)
@given(_programs(_programs(None)), st.sampled_from([lambda a: a, sym, herm]))
def test_every_claim_is_true(program, start):
    rng, results = np.random.default_rng(0), []
    program = [*program, *((("product", OPERANDS[0]), i, 1) for i in (2, 2))]

    def recorded(name, a, b):
        results.append((name, a @ b))
        return a @ b

    exact = SimpleNamespace(
        xp=np,
        multiply=recorded,
        jit=lambda body: body,
        cond=lambda which, yes, no, *args: (yes if which else no)(*args),
        loop=_python_loop,
    )
    traced = SimpleNamespace(
        xp=jnp,
        multiply=lambda name, a, b: jax.named_scope(name)(jnp.matmul)(a, b),
        jit=jax.jit,
        cond=lax.cond,
        loop=lax.fori_loop,
    )

    def whole(how, a, b):
        return _run(program, how, "product", start(a), b)

    with np.errstate(all="ignore"):
        whole(exact, *(rng.normal(size=(2, 3, 3, 3)) + 1j * rng.normal(size=(2, 3, 3, 3))) / 2)
    ours = nv.accelerate(functools.partial(whole, traced))
    eqns = products_in(jax.make_jaxpr(ours)(*[like(3, 3, 3, dtype=c64)] * 2).jaxpr)
    claims = {str(x.source_info.name_stack): x.params["product"].symmetry for x in eqns}
    for name, result in results:
        if claims[name] and np.isfinite(result).all():
            mirrored = result.mT.conj() if claims[name] is Symmetry.HERMITIAN else result.mT
            np.testing.assert_allclose(result, mirrored, atol=1e-8 * (1 + abs(result).max()))


def muon_update(gradients, **options):
    numbers = optax.contrib.MuonDimensionNumbers(-2, -1)
    muon = optax.contrib.muon(1.0, muon_weight_dimension_numbers=numbers, **options)
    return muon.update(gradients, muon.init(gradients), gradients)[0]


@pytest.mark.parametrize(
    ("shape", "dtype", "preconditioning", "expected"),
    [
        ((4, 8), f32, "frobenius", "SS-"),
        ((8, 4), bf16, "frobenius", "SS-"),
        ((3, 8, 4), f32, "aol", "SS-SS-"),
        ((3, 4, 8), bf16, "schatten", "SS-SS-"),
    ],
)
def test_claims_in_muon(shape, dtype, preconditioning, expected):
    update = nv.accelerate(functools.partial(muon_update, preconditioning=preconditioning))
    assert claims_in(update, like(*shape, dtype=dtype)) == expected


def test_muon_update(rng):
    gradients = normal(rng, (2, 24, 12))
    actual = jax.jit(nv.accelerate(muon_update))(gradients)
    np.testing.assert_allclose(actual, jax.jit(muon_update)(gradients), atol=1e-4)


@pytest.mark.usefixtures("hopper")
def test_explain_notes_muons_symmetric_products():
    records = nv.explain(nv.accelerate(muon_update))(like(1024, 2048))
    assert [any(x.startswith("symmetric") for x in r.notes) for r in records] == [True, True, False]


def step_loss(x, c):
    a = x @ x.T / 8
    return jnp.sin((c * a @ a + a) @ x).sum()


@pytest.mark.parametrize("order", ["inside", "outside"])
def test_gradients(rng, order):
    gradient = functools.partial(jax.value_and_grad, argnums=(0, 1))
    plain, args = gradient(step_loss), (normal(rng, (6, 8)), np.float32(0.5))
    ours = nv.accelerate(plain) if order == "inside" else gradient(nv.accelerate(step_loss))
    assert claims_in(ours, *args) == "SS" + "-" * 7
    assert_like_float64(jax.jit(ours)(*args), plain, *args, terms=48)


def test_mapping_only_the_scalar(rng):
    args, mapped = normals(rng, (6, 8), (6,)), functools.partial(jax.vmap, in_axes=(None, 0))
    actual = jax.jit(mapped(nv.accelerate(step_loss)))(*args)
    assert_like_float64(actual, mapped(step_loss), *args, terms=48)
