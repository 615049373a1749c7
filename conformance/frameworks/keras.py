"""Reads Keras layers and optimizers."""

import keras

from conformance.frameworks.trees import Leaf


def statistics_of(layers: list[keras.Layer]) -> set[int]:
    """The ids of moving statistics and seeds, which Keras keeps in parameters that never trained."""
    variables = {id(each): each for layer in layers for each in layer.variables}
    # No public list tells the two apart once a layer is frozen.
    weights = {
        id(each)
        for outer in layers
        for layer in outer._flatten_layers()
        for each in layer._trainable_variables
    }
    return {id(each.value) for key, each in variables.items() if key not in weights}


def children(value: keras.Layer | keras.Optimizer) -> list[Leaf]:
    """By position, as Keras numbers its layers anew in each build."""
    optimizer = getattr(value, "optimizer", None)
    found = [Leaf(f"weights.{index}", each.value) for index, each in enumerate(value.variables)]
    return found if optimizer is None else [*found, Leaf("optimizer", optimizer)]
