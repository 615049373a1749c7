from conformance import spec

CASES = [
    spec.Case(
        name="ours/head",
        model=(spec.Linear("fc", 3, 4), spec.GELU(), spec.Linear("out", 4, 2)),
        data=spec.Data((5, 3)),
        loss=spec.CrossEntropy(label_smoothing=0.1),
        optimizer=spec.AdamW(lr=3e-4, beta2=0.95),
        clip=spec.ClipNorm(1.0),
    ),
]
