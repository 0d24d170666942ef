"""What XLA makes of a step."""

import chex
import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from jax import export
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose

import optax_sign
from tests.helpers import (
    FORMATS,
    assert_identical,
    every_optimizer,
    every_paper,
    every_rule,
    every_state,
    make,
    normal,
    stepper,
    train,
)
from tests.operators import arguments, call
from tests.programs import SHAPES, assert_no_temporary, is_reshaped, lowered, tree

SLOW_SHAPES = [(63, 129, 3, 3), (64, 130, 3, 3), (99_999,)]


def assert_operator_has_no_temporary(rule, args):
    names = [name for name in ("var", "m", "v") if name in args]
    state = [args[name] for name in names]
    rest = {name: x for name, x in args.items() if name not in names}
    assert_no_temporary(
        lambda state, args: call(rule, args | dict(zip(names, state, strict=True))),
        0,
        state,
        rest,
    )


@every_optimizer
def test_donated_step_has_no_temporary(rule, fmt):
    plain = [x for dtype in ("float32", "bfloat16", "float16") for x in tree(dtype)]
    tx = make(rule, fmt, weight_decay=0.1, mask=[False, True])
    params = [plain, plain[2::3]]
    assert_no_temporary(
        stepper(tx), (0, 1), params, jax.eval_shape(tx.init, params), params
    )


@every_rule
@pytest.mark.parametrize(
    "dtypes", ["complex64 complex64", "float64 float64", "bfloat16 float32"]
)
def test_nor_in_other_dtypes(rule, dtypes, x64):
    tx, (params, grads) = make(rule), map(tree, dtypes.split())
    assert_no_temporary(
        stepper(tx), (0, 1), params, jax.eval_shape(tx.init, params), grads
    )


@every_paper
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_donated_operator_has_no_temporary(rule, dtype):
    assert_operator_has_no_temporary(rule, arguments(rule, SHAPES[0], (dtype,) * 4))


def one_device_mesh(kind):
    return jax.make_mesh((1,), ("x",), (kind,), devices=jax.devices()[:1])


@every_state
def test_slow_shapes_are_reshaped(rule, fmt):
    tx = make(rule, fmt)
    params = [normal(*shape, dtype="bfloat16") for shape in SLOW_SHAPES]
    args = params, tx.init(params), params
    with jax.set_mesh(one_device_mesh(AxisType.Auto)):
        placed = jax.device_put(args, PartitionSpec())
        assert not is_reshaped(stepper(tx), *placed)
        want = jax.jit(stepper(tx))(*placed)
    assert is_reshaped(stepper(tx), *args)
    assert_no_temporary(stepper(tx), (0, 1), *args)
    assert_identical(jax.jit(stepper(tx))(*args), want)
    for platform in ("cuda", "tpu"):
        assert "optimization_barrier" not in lowered(stepper(tx), platform, *args)


@pytest.mark.parametrize("shape", SLOW_SHAPES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_operators_are_reshaped_too(shape, dtype):
    args = arguments("adamax", shape, (dtype,) * 4)
    with jax.set_mesh(one_device_mesh(AxisType.Auto)):
        want = call(
            "adamax", args | {"grad": jax.device_put(args["grad"], PartitionSpec())}
        )
    assert is_reshaped(lambda args: call("adamax", args), args)
    assert_operator_has_no_temporary("adamax", args)
    chex.assert_trees_all_close(call("adamax", args), want, rtol=1e-6, atol=1e-6)


def test_explicit_mesh_of_one_device():
    mesh = one_device_mesh(AxisType.Explicit)
    tx, g = make("adamax"), normal(*SLOW_SHAPES[0])
    with jax.set_mesh(mesh):
        placed = jax.device_put(g, PartitionSpec(None, "x"))
        updates, _ = tx.update(placed, tx.init(placed))
    assert_allclose(updates, -0.1 * g / (abs(g) + 1e-8), 1e-5)


def test_operator_exports_with_a_symbolic_shape():
    def fn(x):
        return optax_sign.ops.apply_addsign(x, x, 0.5, 1.0, 1.0, 0.9, x)[0]

    shape = jax.ShapeDtypeStruct(export.symbolic_shape("a, b"), "float32")
    assert_allclose(export.export(jax.jit(fn))(shape).call(normal(2, 3)), 0)


@every_state
def test_eager_update_is_one_program(rule, fmt, compilations):
    params = [jnp.ones(n, "bfloat16") for n in (17, 19, 23)]
    state = make(rule, fmt).init(params)
    compilations.clear()
    for lr in (0.1, 0.2, 0.3):
        _, state = make(rule, fmt, lr).update(params, state, params)
    assert len(compilations) == 1


def test_a_pickled_optimizer_does_not_compile_again(compilations):
    for fmt in FORMATS:
        tx, g = make("adamax", fmt), jnp.ones(31)
        state = tx.init(g)
        want = tx.update(g, state)
        compilations.clear()
        assert_identical(
            cloudpickle.loads(cloudpickle.dumps(tx)).update(g, state), want
        )
        assert not compilations


def test_the_wrappers_can_be_pickled():
    tx = optax_sign.in_float32(
        optax_sign.accumulated(optax_sign.guarded(make("addsign")), 1)
    )
    copy, g = cloudpickle.loads(cloudpickle.dumps(tx)), jnp.ones(31)
    assert_identical(copy.update(g, tx.init(g), g), tx.update(g, tx.init(g), g))


@pytest.mark.parametrize(
    ("rule", "fmt", "dtype"),
    [
        ("adamax", "8bit", "bfloat16"),
        ("cautious", "16bit", "float32"),
        ("addsign", "8bit", "float32"),
        ("powersign", "full", "float16"),
    ],
)
def test_many_small_leaves_step_in_stacks_to_the_same_bits(rule, fmt, dtype):
    tx = make(rule, fmt, weight_decay=0.1, mask=[i % 2 for i in range(17)])
    params = [normal(5, 13, dtype=dtype, seed=i) for i in range(17)]
    grads = [normal(3, 5, 13, dtype=dtype, seed=17 + i) for i in range(17)]
    with jax.set_mesh(one_device_mesh(AxisType.Auto)):
        apart = train(tx, *jax.device_put((params, grads), PartitionSpec()))
    assert_identical(train(tx, params, grads), apart)
    text = lowered(stepper(tx), "cpu", params, tx.init(params), params)
    assert "8x5x13" in text and "9x5x13" in text


def test_many_small_leaves_have_a_derivative():
    def moved(lr):
        tx, params = make("addsign", "8bit", lr), [jnp.ones(4, "bfloat16")] * 8
        return stepper(tx)(params, tx.init(params), params)[0][0].astype("f").sum()

    assert jax.jit(jax.grad(moved))(0.1) == -8


@every_paper
def test_eager_operator_is_one_program(rule, compilations):
    for lr in (0.1, 0.2):
        call(rule, arguments(rule, (29,)) | {"lr": lr})
    assert len(compilations) == 1


@every_state
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_without_cpu_workarounds(rule, fmt, platform):
    tx, params = make(rule, fmt), tree("bfloat16") + tree("complex64") * (fmt == "full")
    params += [jax.ShapeDtypeStruct((2,), "bfloat16")] * 40
    paper = rule.replace("cautious", "adamax")

    def both(params, state, args):
        return stepper(tx)(params, state, params), call(paper, args)

    args = (
        params,
        jax.eval_shape(tx.init, params),
        arguments(paper, dtypes=("bfloat16",) * 4),
    )
    text = lowered(both, platform, *args)
    assert "stablehlo.multiply" in text
    assert "optimization_barrier" not in text
    assert "40x2x" not in text
