"""The Flax module, against dense gradients and the functional API."""

import functools
import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from tests import cases

# A Flax that is too old for this JAX raises ImportError.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
optax = pytest.importorskip("optax")
tnx = pytest.importorskip("jax_tbe.nnx")

pytestmark = pytest.mark.host_only

FEATURES = {"user": "users", "seen": "items", "item": "items"}
LISTS = [[[1], [4]], [[2, 2, 6], []], [[6], [0]]]
BAGS = tbe.Bags.from_lists(LISTS, capacity=9)
OTHER = tbe.Bags.from_lists([[[6, 3], [5], [2]]])


@pytest.fixture(autouse=True)
def promotion_as_flax_needs_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class Model(nnx.Module):
    def __init__(self, rows=7, dtype=jnp.float32, **options):
        rngs = nnx.Rngs(0)
        tables = {"users": tnx.Table(rows, 4, dtype), "items": tnx.Table(rows + 1, 3, dtype)}
        self.embed = tnx.Embeddings(tables, FEATURES, rngs=rngs, **options)
        self.linear = nnx.Linear(10, 1, rngs=rngs)
        self.positions = nnx.Param(jnp.linspace(0.5, 2, 9, dtype=jnp.float32))

    def __call__(self, bags):
        return self.linear(jnp.concatenate(list(self.embed(bags).values()), axis=1))


def once(model, bags):
    return jnp.sum(jnp.sin(model(bags)))


def twice(model, bags):
    return once(model, bags) * jnp.sum(model.embed(OTHER, ["item"])["item"] ** 2)


def learned_weights(model, bags):
    return once(model, bags.with_weights(model.positions[...]))


def nested(model, bags):
    jitted = nnx.jit(once)
    return jitted(model, bags) * nnx.remat(twice)(model, bags) + jitted(model, bags) ** 2


def unused_output(model, bags):
    model.embed(OTHER, ["seen"])
    return once(model, bags)


def train(loss):
    def step(model, optimizer, *args):
        value, grads = tnx.value_and_grad(loss)(model, *args)
        optimizer.update(model, grads)
        return value

    return step


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), found, expected)


def test_outputs_by_name_from_every_kind_of_input():
    embed = Model(pooling={"user": "sum", "seen": "mean", "item": "sum"}).embed
    users, items = (np.asarray(table, np.float64) for table in embed.tables.get_value())
    seen = np.stack([items[[2, 2, 6]].mean(axis=0), np.zeros(3)])
    expected = {"user": users[[1, 4]], "seen": seen, "item": items[[6, 0]]}
    parts = dict(zip(FEATURES, BAGS.split(capacity=5), strict=True))
    padded = {"item": [6, 0], "seen": [[2, 2, 6], [-1] * 3], "user": [1, 4]}
    padded = {name: np.array(ids) for name, ids in padded.items()}
    for bags in BAGS, parts, padded, parts | {"item": padded["item"]}:
        assert list(embed(bags)) == list(FEATURES)
        assert_close(jax.jit(lambda embed, bags: embed(bags))(embed, bags), expected)
    assert_close(embed({"item": padded["item"]}), {"item": expected["item"]})


def test_unpooled_features_and_unequal_batches():
    table = np.arange(12, dtype=np.float32).reshape(6, 2)
    pooling = {"a": "none", "b": "sum", "c": "sum"}
    embed = tnx.Embeddings({"t": table}, dict.fromkeys("abc", "t"), pooling=pooling)
    found = embed({"a": np.array([[5, -1]]), "b": np.array([1]), "c": np.array([2, 3])})
    assert found["a"].tolist() == [[[10, 11], [0, 0]]]
    assert_close((found["b"], found["c"]), (table[[1]], table[[2, 3]]))


@pytest.mark.parametrize(
    ("loss", "pooling"),
    [
        *((loss, "mean") for loss in (twice, learned_weights, nested, unused_output)),
        (once, {"user": "sum", "seen": "max", "item": "mean"}),
    ],
)
def test_gradients_are_the_dense_ones_and_change_nothing(loss, pooling):
    model = Model(pooling=pooling)
    before = jax.device_get(nnx.to_pure_dict(nnx.state(model)))
    value, expected = nnx.jit(nnx.value_and_grad(loss))(model, BAGS)
    found, grads = nnx.jit(tnx.value_and_grad(loss))(model, BAGS)
    tables = expected.pop("embed")["tables"]
    assert_close((found, grads.dense), (value, expected))
    assert_close(grads.sparse["embed"].to_dense(), tables.get_value())
    jax.tree.map(np.testing.assert_array_equal, nnx.to_pure_dict(nnx.state(model)), before)


@pytest.mark.parametrize("how", ["jit_step", "nnx.jit", "eager"])
def test_steps_match_the_functional_api(how):
    model, sparse, dense = Model(), tbe.optim.adam(0.1), optax.adam(0.01)
    tables, linear = jax.tree.map(jnp.copy, (model.embed.tables.get_value(), model.linear))
    state, dense_state = sparse.init(tables), dense.init(linear)
    optimizer = tnx.Optimizer(model, dense, sparse)
    step = {
        "jit_step": tnx.jit_step(train(once), model, optimizer),
        "nnx.jit": functools.partial(nnx.jit(train(once), donate_argnums=(0, 1)), model, optimizer),
        "eager": functools.partial(train(once), model, optimizer),
    }[how]
    for _ in range(3):
        step(BAGS)
        pooled, pullback = tbe.sparse_vjp(tables, BAGS, feature_tables=(0, 1, 1))
        d_linear, d_pooled = jax.grad(lambda f, x: jnp.sin(f(x)).sum(), (0, 1))(linear, pooled)
        tables, state = sparse.apply(pullback(d_pooled), state, tables)
        updates, dense_state = dense.update(d_linear, dense_state)
        linear = optax.apply_updates(linear, updates)
    assert_close((model.embed.tables.get_value(), model.linear), (tables, linear))
    assert_close(optimizer.states["embed"].get_value(), state)


@pytest.mark.parametrize("loss", [twice, learned_weights, nested, unused_output])
def test_a_step_makes_nothing_table_sized(loss):
    def make():
        model = Model(rows=10_000_000)
        return model, tnx.Optimizer(model, optax.adam(0.1), tbe.optim.adagrad(0.1))

    def step(model, optimizer, bags):
        train(loss)(model, optimizer, bags)
        return model, optimizer

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*jax.eval_shape(make), BAGS).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 100_000
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 100_000


def test_one_array_starts_two_tables():
    embed = tnx.Embeddings(dict.fromkeys("ab", jnp.ones((3, 1))))
    optimizer = tnx.Optimizer(embed, optax.sgd(1.0), tbe.optim.sgd(1.0))
    step = tnx.jit_step(train(lambda embed, bags: embed(bags)["b"].sum()), embed, optimizer)
    step(tbe.Bags.from_lists([[[0]], [[2]]]))
    assert [x.ravel().tolist() for x in embed.by_name().values()] == [[1, 1, 1], [1, 1, 0]]


def test_jit_step_is_in_place_and_follows_other_state():
    model = Model(rows=5000, dtype=jnp.bfloat16)
    model.dropout, model.norm = nnx.Dropout(0.5), nnx.BatchNorm(1, rngs=nnx.Rngs(1))
    model.constant = jnp.ones(1)
    optimizer, rngs = tnx.Optimizer(model, optax.sgd(0.1), tbe.optim.sgd(0.1)), nnx.Rngs(2)

    def loss(model, rngs, bags):
        return jnp.sum(model.dropout(model.norm(model(bags)), rngs=rngs) * model.constant)

    step = tnx.jit_step(train(loss), model, optimizer, rngs)
    addresses = [table.unsafe_buffer_pointer() for table in model.embed.tables.get_value()]
    step(BAGS), step(BAGS)
    assert [table.unsafe_buffer_pointer() for table in model.embed.tables.get_value()] == addresses
    assert rngs.default.count[...] == optimizer.dense.step[...] == 2
    assert model.norm.mean[...] != 0
    model.norm.scale[...], model.norm.bias[...] = jnp.zeros(1), jnp.zeros(1)
    assert step(BAGS) == 0


def test_flax_alone_trains_the_tables_too():
    ours, theirs = Model(), Model()
    train(twice)(ours, tnx.Optimizer(ours, optax.sgd(0.1), tbe.optim.sgd(0.1)), BAGS)
    optimizer = nnx.Optimizer(theirs, optax.sgd(0.1), wrt=nnx.Param)
    optimizer.update(theirs, nnx.grad(twice)(theirs, BAGS))
    assert_close(nnx.state(theirs), nnx.state(ours))
    assert not np.allclose(ours.embed.tables.get_value()[0], Model().embed.tables.get_value()[0])
    grads = tnx.grad(once)(theirs, BAGS)
    for wrong in grads, grads.dense:
        with pytest.raises((ValueError, TypeError)):
            optimizer.update(theirs, wrong)


def test_several_modules_shared_frozen_and_idle():
    def table(name):
        return tnx.Embeddings({name: jnp.ones((3, 1))})

    shared = tnx.Embeddings({"a": jnp.ones((3, 1)), "b": jnp.ones((3, 1))})
    served = table("e").quantize("int8")
    model = nnx.List([shared, shared, table("c"), table("d"), served])
    sparse = {"a": tbe.optim.sgd(1.0), "b": None, "c": tbe.optim.sgd(2.0), "d": tbe.optim.sgd(1.0)}

    def loss(model):
        calls = [(0, "a"), (1, "a"), (1, "b"), (2, "c"), (4, "e")]
        return sum(model[i]({name: np.array([1])})[name].sum() for i, name in calls)

    assert tnx.jit_step(train(loss), model, tnx.Optimizer(model, optax.sgd(1), sparse))() == 5
    found = [table.ravel().tolist() for i in (0, 2, 3) for table in model[i].tables.get_value()]
    assert found == [[1, -1, 1], [1, 1, 1], [1, -1, 1], [1, 1, 1]]


def test_grads_add_scale_and_clip():
    model = Model()
    grads, aux = tnx.grad(lambda m, *, b: (once(m, b), 7), has_aux=True)(model, b=BAGS)
    norm = tbe.global_norm(nnx.grad(once)(model, BAGS))
    assert aux == 7
    assert_close(tbe.global_norm(grads + 2 * grads), 3 * norm)
    assert_close(tbe.global_norm(sum([grads, grads]) / 4), norm / 2)
    assert_close(tbe.global_norm(tbe.clip_by_global_norm(grads, 0.5)), 0.5)


def test_a_quantized_module_serves():
    embed = Model().embed
    served = embed.quantize("int8")
    assert isinstance(embed.tables.get_value()[0], jax.Array)
    assert [table.format for table in served.tables.get_value()] == ["int8"] * 2
    assert embed.quantize("int8", half_scales=True).by_name()["items"].half_scales
    found = nnx.jit(lambda module: module(BAGS))(served)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.02), found, embed(BAGS))


def test_a_bad_id_leaves_the_tables_alone():
    model = Model()
    step = tnx.jit_step(train(once), model, tnx.Optimizer(model, optax.sgd(1), tbe.optim.sgd(1)))
    step(tbe.Bags.from_lists([[[1]], [[2]], [[8]]]))
    with pytest.raises(tbe.BadValueError, match="id 8"):
        tbe.check()
    cases.assert_same_bits(model.embed.tables.get_value()[0], Model().embed.tables.get_value()[0])


def in_a_scan(model, bags):
    scan = nnx.scan(lambda m, total: total + once(m, bags), in_axes=(None, nnx.Carry),
                    out_axes=nnx.Carry, length=2)  # fmt: skip
    return scan(model, 0.0) + once(model, bags)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, b: once(Model(), b), "it calls none"),
        (in_a_scan, "cannot be collected"),
        (lambda m, b: jax.checkpoint(lambda b: once(m, b))(b), "cannot be collected"),
        (lambda m, b: once(nnx.clone(m), b), "cannot be collected"),
        (lambda m, b: once(m, b) + m.embed.by_name()["items"].sum(), "'embed' directly"),
    ],
)
def test_no_gradient_is_silently_lost(loss, message):
    with pytest.raises(ValueError, match=message):
        tnx.grad(loss)(Model(), BAGS)


@pytest.mark.subprocess
def test_the_functional_api_imports_no_framework():
    names = "{'flax', 'optax', 'orbax', 'pyarrow', 'torch'}"
    cases.run_python("-c", f"import jax_tbe, sys; assert not {names} & sys.modules.keys()")


def test_a_flax_that_does_not_import_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match="pip install flax"):
        importlib.reload(tnx)


SGD = tbe.optim.sgd(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tnx.Embeddings([jnp.ones((1, 1))]), "tables: expected a dict"),
        (lambda m: tnx.Embeddings({"a": tnx.Table(1, 1)}), "rngs: expected"),
        (lambda m: tnx.Embeddings({"a": (3, 4)}), r"tables\['a'\]: expected a \[rows, dim\]"),
        (lambda m: tnx.Embeddings({"a": 0}, {"f": "b"}), r"one of \['a'\], got 'b'"),
        (lambda m: tnx.Embeddings({"a": tbe.ssd.Table(4)}), "ssd.Table. A module cannot hold a st"),
        (lambda m: tnx.jit_step(m), "objects: expected at least one"),
        (lambda m: Model(pooling="avg"), "pooling: expected one of"),
        (lambda m: Model(pooling={"user": "sum"}), "pooling: expected an entry for each"),
        (lambda m: tnx.Table(3, 0), "dim: expected 1 to"),
        (lambda m: m.embed(OTHER), "bags: expected 3 features"),
        (lambda m: m.embed(np.zeros(3, int)), "bags: expected a Bags"),
        (lambda m: m.embed({"users": OTHER}), "bags: expected one of"),
        (lambda m: m.embed({"user": BAGS}), r"bags\['user'\]: expected one feature"),
        (lambda m: m.embed(BAGS, ["user", "item", "item"]), "each name once"),
        (lambda m: tnx.grad(once)(m.linear, BAGS), "model: expected"),
        (lambda m: tnx.Optimizer(m, SGD, optax.sgd(1)), "dense: expected an Optax"),
        (lambda m: tnx.Optimizer(m, optax.sgd(1), optax.sgd(1)), "sparse: expected an optimizer"),
        (lambda m: tnx.Optimizer(m, optax.sgd(1), {"users": SGD}), "sparse: expected an entry"),
        (
            lambda m: tnx.Optimizer(m, optax.sgd(1), SGD).update(m, nnx.grad(once)(m, BAGS)),
            "grads: expected the Grads",
        ),
        (lambda m: tnx.jit_step(lambda m: setattr(m, "x", nnx.Param(1)), m)(), "but it adds"),
        (lambda m: tnx.jit_step(lambda m: setattr(m, "x", jnp.ones(1)), m)(), "but it adds"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Model())
