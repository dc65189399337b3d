"""Factorisations and solves on meshes of CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
from checks import normal, widened
from meshes import compile_and_watch, place, traffic
from triangles import assert_factors, assert_solves, positive_definite, triangle

import jax_nuvec as nv


def run(fn, mesh, *arrays):
    """The result, and what moved between the devices."""
    with jax.set_mesh(mesh):
        compiled, hlo = compile_and_watch(jax.jit(fn).lower(*arrays))
        return np.asarray(compiled(*arrays)), traffic(hlo)


def test_each_device_factors_its_own_matrices(rng, mesh):
    a = positive_definite(rng, 4, 2, 6)
    factor, moved = run(nv.linalg.cholesky, mesh, place(mesh, a, "x", "y"))
    assert_factors(factor, a)
    assert not moved


def test_the_gradient_of_a_sharded_batch(rng, mesh):
    def energy(a, b):
        return (b * nv.linalg.cho_solve((nv.linalg.cholesky(a), True), b)).sum()

    a, b = positive_definite(rng, 4, 6), normal(rng, (4, 6, 1))
    gradient, moved = run(jax.grad(energy), mesh, place(mesh, a, "x"), place(mesh, b, "x"))
    x = np.linalg.solve(widened(a), b)
    np.testing.assert_allclose(gradient, -x @ x.mT, atol=1e-4)
    assert not moved


def test_mapped_right_hand_sides_stay_where_they_are(rng, mesh):
    a, b = triangle(rng, 6), normal(rng, (8, 6))
    solve = jax.vmap(nv.linalg.solve_triangular, (None, 0))
    x, moved = run(solve, mesh, place(mesh, a), place(mesh, b, "x"))
    assert_solves(x.T, a, b.T, lower=False)
    assert not moved


def test_a_divided_triangle_is_gathered(rng, mesh):
    a, b = triangle(rng, 6), normal(rng, (6, 8))
    arrays = place(mesh, a, "x"), place(mesh, b, None, "y")
    x, moved = run(nv.linalg.solve_triangular, mesh, *arrays)
    assert_solves(x, a, b, lower=False)
    assert moved == {"all-gather": a.nbytes / 2}


def test_explain_gives_one_devices_shard(explicit_mesh):
    (record,) = nv.explain(nv.linalg.cholesky)(place(explicit_mesh, np.ones((4, 6, 6), "f4"), "x"))
    assert (record.kernel, record.batch) == ("cholesky", 2)


def test_a_shared_triangles_gradient_is_summed_under_shard_map(rng, explicit_mesh):
    def total(solve, a, b):
        return jnp.square(solve(a, b)).sum()

    specs = {"in_specs": (jax.P(), jax.P(None, "x")), "out_specs": jax.P(None, "x")}
    a, b = triangle(rng, 6), normal(rng, (6, 8))
    gradient = jax.jit(jax.grad(total, 1), static_argnums=0)
    sharded = jax.shard_map(nv.linalg.solve_triangular, **specs)
    found = gradient(sharded, a, place(explicit_mesh, b, None, "x"))
    np.testing.assert_allclose(found, gradient(jax.scipy.linalg.solve_triangular, a, b), atol=1e-4)
