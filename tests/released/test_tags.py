"""A spec is stored under its class's name in lower case, so renaming a class would orphan stored files."""

from msgspec import Struct

from conformance import spec

# Of every spec in the first release, commit 488ee9d
RELEASED = """
    adadelta adafactor adagrad adam adamax adamw adaptiveavgpool asgd attention avgpool batchnorm
    bcewithlogits case clipnorm clipvalue conv convtranspose cosine crossentropy data embedding embeddingbags
    flatten gelu group groupnorm gru huber injection lamb layernorm leakyrelu linear lion lossscaler lstm
    maxpool mse muon nadam positions radam relu residual resume rmsnorm rmsprop rowwiseadagrad rprop sgd
    sigmoid silu sparseadam start stepdecay table tanh unused warmup
"""


def test_every_released_tag_still_names_its_spec():
    public = {name: getattr(spec, name) for name in spec.__all__}
    configs = {
        name.lower(): each.__struct_config__
        for name, each in public.items()
        if isinstance(each, type) and issubclass(each, Struct)
    }
    stored_as = {name: (config.tag_field, config.tag) for name, config in configs.items()}
    assert [tag for tag in RELEASED.split() if stored_as.get(tag) != ("type", tag)] == []
