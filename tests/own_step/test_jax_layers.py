"""The scores of a JAX step by layer. Its parameters are sorted by name, and run in another order."""

from jax_steps import Normed, jax, jnp, labelled, linen_training, through, training
from layer_scores import failing, first_wrong, names, scores
from verdicts import assert_wrong


def test_dropped_statistics_are_marked_at_their_layer():
    result = assert_wrong(linen_training(Normed(), labelled, keeps_stats=False), "never written back")
    assert failing(result) == [first_wrong(result)] == ["BatchNorm_0"]
    assert (names(result), result.in_running_order) == (["Dense_0", "BatchNorm_0", "Dense_1"], True)


def test_a_cut_is_marked_at_the_layer_before_it_though_a_penalty_reads_the_weights_first():
    def penalised(params, batch):
        penalty = sum((each**2).sum() for each in jax.tree.leaves(params)) / 1e3
        return through(lambda x: jnp.tanh(x) + jax.lax.stop_gradient(x))(params, batch) + penalty

    result = assert_wrong(training(penalised), "stop_gradient")
    assert (names(result), failing(result)) == (["hidden", "head"], ["hidden"])
    assert scores(result, "head")["gradient"].ok


def test_a_gradient_that_is_not_finite_has_its_layer():
    result = assert_wrong(training(through(lambda x: jnp.where(x > 0, jnp.sqrt(x), x))), "not")
    assert (first_wrong(result), result.in_running_order) == ("hidden", True)
