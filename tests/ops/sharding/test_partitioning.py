"""On a mesh our kernel runs on each device's shards, and no more data moves than with lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulation
from checks import assert_close, assert_product, bf16, f32, like, normals, pull_back, widened
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from meshes import QUICKLY, compile_and_watch, cpu_mesh, place, traffic

import jax_nuvec as nv
from jax_nuvec.ops.dot import lowering
from jax_nuvec.runtime import custom_call

XY = "x", "y"
optional_matmul = nv.accelerate(functools.partial(jnp.matmul, precision="highest"))
M, K, N = 32, 16, 48
# The specs of x, w and x @ w, and each device's M, N and K.
LAYOUTS = {
    "data": (P(XY), P(), P(XY), (8, 48, 16)),
    "columns": (P(), P(None, XY), P(None, XY), (32, 12, 16)),
    "rows": (P(None, XY), P(XY), P(), (32, 48, 4)),
    "data and rows": (P("x", "y"), P("y"), P("x"), (16, 48, 8)),
    "sequence and columns": (P(XY), P(None, "y"), P("x", "y"), (16, 24, 16)),
    "sequence and rows": (P("x", "y"), P("y"), P(XY), (16, 48, 8)),
    "fsdp": (P(XY), P(XY), P(XY), (8, 48, 16)),
    "fsdp within data": (P(XY), P(None, "y"), P(XY), (8, 48, 16)),
    "fsdp and columns": (P("x"), P("x", "y"), P("x", "y"), (16, 24, 16)),
}
# In bf16, each partial sum and each step of their reduction is rounded.
BF16_REDUCTION = 4 * 2.0**-8


@pytest.fixture
def current_mesh(mesh):
    with jax.set_mesh(mesh):
        yield mesh


@pytest.fixture
def automatic_mesh():
    mesh = cpu_mesh(AxisType.Auto)
    with jax.set_mesh(mesh):
        yield mesh


def giving(spec, product):
    """`product`, with its result sharded as the current mesh's kind allows."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return functools.partial(product, out_sharding=spec)
    return lambda *args: lax.with_sharding_constraint(product(*args), spec)


def shapes(problems):
    return sorted((x.m, x.n, x.k) for x in problems)


def assert_moves_no_more(ours, plain):
    """Only for a GPU does XLA turn an all-reduce and a slice into a reduce-scatter, at half the
    cost. So ours count double: they must stand for all-reduces that lax has here."""
    ours, plain = traffic(ours), traffic(plain)
    for moved in ours, plain:
        moved["all-reduce"] = moved.get("all-reduce", 0) + 2 * moved.pop("reduce-scatter", 0)
    assert {kind: size for kind, size in ours.items() if size > plain.get(kind, 0)} == {}


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_and_both_gradients(rng, current_mesh, kernel_calls, layout):
    x_spec, w_spec, y_spec, (m, n, k) = LAYOUTS[layout]
    g, x, w = arrays = normals(rng, (M, N), (M, K), (K, N), dtype=bf16)
    specs = y_spec, x_spec, w_spec
    placed = [place(current_mesh, x, *spec) for x, spec in zip(arrays, specs, strict=True)]

    def compiled(matmul):
        def step(g, x, w):
            y, gradients = jax.vjp(giving(y_spec, matmul), x, w)
            return y, *gradients(g)

        return compile_and_watch(jax.jit(step, out_shardings=specs).lower(*placed))

    (step, ours), (_, plain) = compiled(nv.matmul), compiled(jnp.matmul)
    assert_moves_no_more(ours, plain)
    assert shapes(kernel_calls) == sorted([(m, n, k), (m, k, n), (k, n, m)])
    assert ("reduce-scatter" in traffic(ours)) == ("fsdp" in layout or "sequence" in layout)
    for result, operands in zip(step(*placed), [(x, w), (g, w.T), (x.T, g)], strict=True):
        assert_product(result, *operands, BF16_REDUCTION)


@pytest.mark.parametrize("layout", ["sequence and columns", "fsdp and columns"])
def test_a_training_step_of_fused_layers(rng, current_mesh, kernel_calls, layout):
    x_spec, up_spec, hidden_spec, _ = LAYOUTS[layout]
    down_spec = P(*[*up_spec, None, None][1::-1])
    specs = x_spec, up_spec, up_spec, down_spec
    arrays = [x / 4 for x in normals(rng, (M, K), (K, N), (K, N), (N, K))]
    placed = [place(current_mesh, x, *spec) for x, spec in zip(arrays, specs, strict=True)]

    def fused(x, gate, up, down):
        hidden = giving(hidden_spec, nv.gated_linear)(x, gate, up)
        return giving(x_spec, nv.gemm)(hidden, down, x)

    def unfused(x, gate, up, down, giving=giving):
        widen = giving(hidden_spec, jnp.matmul)
        return giving(x_spec, jnp.matmul)(jax.nn.silu(widen(x, gate)) * widen(x, up), down) + x

    def gradients(block):
        return jax.grad(lambda *xs: (block(*xs) ** 2).sum(), range(4))

    ours, plain = (
        jax.jit(gradients(block), out_shardings=specs).lower(*placed).compile(QUICKLY)
        for block in (fused, unfused)
    )
    assert_moves_no_more(ours.as_text(), plain.as_text())
    assert [x.m * x.n * x.k for x in kernel_calls] == [M * N * K // 4] * 9
    with jax.set_mesh(None), jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        whole = functools.partial(unfused, giving=lambda _, product: product)
        exact = jax.device_get(jax.jit(gradients(whole))(*map(widened, arrays)))
    for actual, expected in zip(ours(*placed), exact, strict=True):
        assert_close(actual, expected, abs(expected).max())


@pytest.mark.parametrize("layout", ["data and rows", "sequence and rows", "fsdp and columns"])
def test_an_epilogue_runs_once_on_the_whole_sum(rng, current_mesh, kernel_calls, layout):
    x_spec, w_spec, y_spec, local = LAYOUTS[layout]
    x, w, bias, residual = arrays = normals(rng, (M, K), (K, N), (N,), (M, N))
    specs = x_spec, w_spec, P(), y_spec
    placed = [place(current_mesh, x, *spec) for x, spec in zip(arrays, specs, strict=True)]

    def layer(x, w, *operands, **options):
        return nv.fused_matmul(x, w, lambda y, b, r: jnp.tanh(y + b) + r, *operands, **options)

    result = jax.jit(giving(y_spec, layer))(*placed)
    x, w = widened(x), widened(w)
    assert_close(result, np.tanh(x @ w + bias) + residual, abs(x) @ abs(w) + 1)
    (problem,) = kernel_calls
    assert (shapes([problem]), len(problem.inputs)) == ([local], 2 if problem.k == K else 0)


@pytest.mark.parametrize(("preferred", "item_bytes"), [(None, 2), (f32, 4)])
def test_partial_sums_travel_in_the_products_own_dtype(rng, current_mesh, preferred, item_bytes):
    x, w, bias = normals(rng, (M, K), (K, N), (N,), dtype=bf16)
    placed = place(current_mesh, x, None, "x"), place(current_mesh, w, "x"), bias
    layer = giving(P(), functools.partial(nv.linear, preferred_element_type=preferred))
    compiled, hlo = compile_and_watch(jax.jit(layer).lower(*placed))
    assert traffic(hlo) == {"all-reduce": M * N * item_bytes}
    x, w = widened(x), widened(w)
    tolerance = 2.0**-18 if preferred else 2 * 2.0**-8
    assert_close(compiled(*placed), x @ w + bias, abs(x) @ abs(w) + abs(bias), tolerance)


def test_transposes_and_broadcasts_are_read_in_place(rng, current_mesh, kernel_calls):
    x, w, c = normals(rng, (4, M, K), (N, K), (N, M))

    def layer(x, w, c):
        return nv.gemm(x, w.T[None], c.T)

    placed = place(current_mesh, x, "x"), place(current_mesh, w, "y"), place(current_mesh, c, "y")
    compiled = jax.jit(layer).lower(*placed).compile()
    x, w = widened(x), widened(w)
    assert_close(compiled(*placed), x @ w.T + c.T, abs(x) @ abs(w.T) + abs(c.T))
    (problem,) = kernel_calls
    assert (problem.layout, problem.inputs[0].row_stride) == ("nt", 1)
    assert (problem.batch, problem.n, traffic(compiled.as_text())) == ((2,), N // 2, {})


def test_the_real_custom_call_is_all_that_a_device_runs(current_mesh, monkeypatch):
    """XLA compiles it for the CPU too, given a handler. It is never run."""
    launcher = pytest.importorskip("jax_nuvec._launcher", exc_type=ImportError)
    jax.ffi.register_ffi_target(custom_call.GEMM_TARGET, launcher.handler(), platform="cpu")
    monkeypatch.setattr(simulation, "run_plan", lowering.run_plan)

    def custom_calls(*operands):
        text = jax.jit(lambda x, w: nv.matmul(x, w.T)).lower(*operands).compile().as_text()
        lines = [line for line in text.splitlines() if line.startswith("  ") and " = " in line]
        return [x.partition("backend_config=")[2] for x in lines if " parameter(" not in x]

    x, w = (
        like(n, K).update(sharding=NamedSharding(current_mesh, P(i)))
        for n, i in [(M, "x"), (N, "y")]
    )
    sharded = custom_calls(x, w)
    with jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
        assert sharded == custom_calls(like(M // 2, K), like(N // 2, K))
    assert ["steps" in attributes for attributes in sharded] == [True]


def test_batch_axes_and_scan(rng, current_mesh, kernel_calls):
    q, k = normals(rng, (3, 2, 8, 4, K), (3, 2, 12, 4, K))

    def scores(q, k):
        return lax.map(lambda pair: nv.einsum("bqhd,bkhd->bhqk", *pair), (q, k))

    placed = [place(current_mesh, x, None, "x", None, "y") for x in (q, k)]
    compiled = jax.jit(scores).lower(*placed).compile()
    assert_product(compiled(*placed), q.transpose(0, 1, 3, 2, 4), k.transpose(0, 1, 3, 4, 2))
    assert ([x.matrices for x in kernel_calls], traffic(compiled.as_text())) == ([2], {})


def test_uneven_shards_keep_their_padding_out_of_the_sum(rng, automatic_mesh, kernel_calls):
    a, b = normals(rng, (7, 13), (13, 5))

    def product(a, b):
        # The reciprocals make the padding infinite.
        a, b = (1 / lax.with_sharding_constraint(x, s) for x, s in [(a, P(*XY)), (b, P("y"))])
        return lax.with_sharding_constraint(nv.matmul(a, b), P("x"))

    assert_product(jax.jit(product)(a, b), 1 / a, 1 / b)
    assert shapes(kernel_calls) == [(4, 5, 7)]


def test_a_reshape_that_divides_a_mesh_axis(rng, kernel_calls):
    a, b = normals(rng, (M, K), (2, K, N))
    mesh = Mesh(jax.devices("cpu")[::-1], ("x",))
    product = jax.jit(lambda a, b: nv.matmul(a.reshape(2, -1, K), b).reshape(M, N))
    compiled = product.lower(*(placed := (place(mesh, a, "x"), place(mesh, b)))).compile()
    assert_product(np.reshape(compiled(*placed), (2, -1, N)), a.reshape(2, -1, K), b)
    assert (shapes(kernel_calls), traffic(compiled.as_text())) == ([(M // 4, N, K)], {})


def test_shardings_that_only_jit_knows(rng, mesh, kernel_calls):
    a, b = normals(rng, (M, K), (K, N))
    shardings = [NamedSharding(mesh, spec) for spec in (P("x"), P(None, "y"))]
    assert_product(jax.jit(nv.matmul, in_shardings=shardings)(a, b), a, b)
    assert shapes(kernel_calls) == [(M // 2, N // 2, K)]


def test_explicit_axes_inside_shard_map(rng, explicit_mesh, kernel_calls):
    g, a, b = normals(rng, (M, N), (M, K), (K, N))
    product = jax.shard_map(
        functools.partial(nv.matmul, out_sharding=P()),
        in_specs=(P("x"), P()),
        out_specs=P("x"),
        axis_names={"x"},
    )
    placed = place(explicit_mesh, a, "x", "y"), place(explicit_mesh, b, "y")
    assert_product(jax.jit(product)(*placed), a, b)
    assert shapes(kernel_calls) == [(M // 2, N, K // 2)]
    gradients = jax.jit(pull_back, static_argnums=0)(product, place(explicit_mesh, g, "x"), *placed)
    assert_product(gradients[0], g, b.T)
    assert_product(gradients[1], a.T, g)


def partly_manual():
    mesh = cpu_mesh(AxisType.Auto)
    specs = {"in_specs": (P("x"), P()), "out_specs": P("x"), "axis_names": {"x"}}
    return mesh, jax.shard_map(nv.matmul, **specs), P("x"), P(None, "y")


def partly_explicit(shape=(2, 2)):
    devices = np.reshape(jax.devices("cpu"), shape)
    mesh = Mesh(devices, XY, axis_types=(AxisType.Explicit, AxisType.Auto))
    return mesh, nv.matmul, P("x"), P(None, "y")


def exchanging():
    product = functools.partial(nv.matmul, out_sharding=P("y"))
    return cpu_mesh(AxisType.Explicit), product, P("x"), P()


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (partly_manual, "only some axes"),
        (partly_explicit, "only some axes"),
        (functools.partial(partly_explicit, (1, 4)), "only some axes"),
        (exchanging, "exchange"),
    ],
)
def test_what_we_cannot_partition_goes_to_lax_and_says_so(rng, case, reason):
    a, b = normals(rng, (M, K), (K, N))
    mesh, product, a_spec, b_spec = case()
    placed = place(mesh, a, *a_spec), place(mesh, b, *b_spec)
    with jax.set_mesh(mesh):
        assert reason in nv.explain(product)(*placed)[0].reason
        with pytest.raises(NotImplementedError, match=f"{reason}.*strict=True"):
            jax.jit(product).lower(*placed)
        with nv.options(strict=False):
            compiled = jax.jit(product).lower(*placed).compile()
        assert_product(compiled(*placed), a, b)
    assert "all-gather" not in traffic(compiled.as_text())


def test_a_reduced_weight_keeps_our_kernel(rng, explicit_mesh, kernel_calls):
    a, b = normals(rng, (M, K), (K, N))
    weight = jax.reshard(place(explicit_mesh, b), P(reduced={"x"}))
    assert_product(jax.jit(nv.matmul)(place(explicit_mesh, a, "x"), weight), a, b)
    assert shapes(kernel_calls) == [(M // 2, N, K)]


@pytest.mark.usefixtures("hopper")
def test_an_unreduced_result_goes_to_lax(rng, explicit_mesh):
    a, b = normals(rng, (M, K), (K, N))
    placed = place(explicit_mesh, a, None, "x"), place(explicit_mesh, b, "x")

    def product(a, b):
        return jax.reshard(nv.matmul(a, b, out_sharding=P(unreduced={"x"})), P())

    with pytest.raises(NotImplementedError, match=r"unreduced.*strict=True"):
        jax.jit(product).lower(*placed)
    reasons = [record.reason for record in nv.explain(product)(*placed)]
    assert reasons == ["the result is unreduced"]
    with nv.options(strict=False):
        assert_product(jax.jit(product)(*placed), a, b)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="Shardy is the only partitioner")
@pytest.mark.usefixtures("automatic_mesh")
def test_the_older_partitioner_gets_lax(request):
    flag = "jax_use_shardy_partitioner"
    request.addfinalizer(functools.partial(jax.config.update, flag, True))
    jax.config.update(flag, False)
    assert flag in nv.explain(nv.matmul)(like(M, K), like(K, N))[0].reason


def test_strict_still_forbids_an_epilogue_that_no_kernel_has(rng, current_mesh):
    a, b = (place(current_mesh, x) for x in normals(rng, (M, K), (K, N)))
    with pytest.raises(NotImplementedError, match="XLA would apply the epilogue"):
        nv.linear(a, b, activation=jax.nn.softmax)


def test_batch_invariance_never_divides_k(rng, current_mesh, kernel_calls):
    a, b = normals(rng, (M, K), (K, N))
    placed = place(current_mesh, a, "x", "y"), place(current_mesh, b, "y")
    with nv.options(batch_invariant=True):
        assert_product(jax.jit(giving(P("x"), nv.matmul))(*placed), a, b)
    assert shapes(kernel_calls) == [(M // 2, N, K)]


def test_batch_invariance_refuses_a_mesh_that_we_cannot_partition():
    mesh, product, *_ = partly_explicit()
    with (
        jax.set_mesh(mesh),
        nv.options(strict=False, batch_invariant=True),
        pytest.raises(NotImplementedError, match="batch_invariant=True forbids"),
    ):
        jax.jit(product).lower(like(M, K), like(K, N))


@pytest.mark.usefixtures("allow_fall_back", "hopper")
@pytest.mark.parametrize(("columns", "is_ours"), [(4096, False), (4100, True)])
def test_an_optional_product_is_judged_by_its_shards(explicit_mesh, columns, is_ours):
    """XLA is slow on rows that are not aligned, as a quarter of 4100 is not."""
    sharding = NamedSharding(explicit_mesh, P(None, XY))
    operands = (
        like(4096, 4096, dtype=bf16),
        like(4096, columns, dtype=bf16).update(sharding=sharding),
    )
    assert (nv.explain(optional_matmul)(*operands)[0].reason is None) == is_ours
    text = jax.jit(optional_matmul).lower(*operands).as_text()
    assert ("manual_computation" in text) == is_ours
    with jax.set_mesh(None):
        assert nv.explain(optional_matmul)(operands[0], like(4096, columns, dtype=bf16))[0].reason


@pytest.mark.usefixtures("allow_fall_back", "hopper", "automatic_mesh")
@pytest.mark.parametrize(("dtype", "is_ours"), [(bf16, False), (f32, True)], ids=str)
def test_an_optional_product_without_gain_is_plain_lax_to_the_partitioner(dtype, is_ours):
    square = like(4096, 4096, dtype=dtype)
    text = jax.jit(optional_matmul).lower(square, square).as_text()
    assert ("CustomSPMDPartitioning" in text, "dot_general" in text) == (is_ours, not is_ours)


@pytest.mark.usefixtures("hopper")
def test_explain_gives_local_shapes_on_an_explicit_mesh_of_any_size():
    mesh = AbstractMesh((64, 8), XY, axis_types=(AxisType.Explicit,) * 2)
    x, w = (like(4096, 4096).update(sharding=NamedSharding(mesh, P(*s))) for s in (XY, XY[::-1]))
    with jax.sharding.use_abstract_mesh(mesh):
        (record,) = nv.explain(nv.linear)(x, w, activation=jnp.tanh, out_sharding=P("x"))
    assert (record.m, record.n, record.k, record.epilogue) == (64, 4096, 512, ())
    assert record.notes[:4] == (
        "one device's shard",
        "XLA gathers b over x",
        "XLA sums over y",
        "XLA applies the epilogue after that sum",
    )


@pytest.mark.usefixtures("automatic_mesh")
def test_explain_says_that_automatic_shards_are_unknown():
    (record,) = nv.explain(nv.matmul)(like(M, K), like(K, N))
    assert (record.m, record.n, record.k, record.reason) == (M, N, K, None)
    assert "the whole shape" in record.notes[0]
