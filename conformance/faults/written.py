"""The formulas of the faults that frameworks have by design, written out for a reader.

A backend with no convention on a subject is shown with its standard formula. So each subject shows only the
piece that varies, and stays true of a backend that differs in another piece.
"""

from typing import NamedTuple


class Subject(NamedTuple):
    """Faults that replace one formula share a subject, so that a port sets them against each other."""

    title: str
    standard: str
    instead: dict[str, str]  # by fault


SYMBOLS = (
    "w is a weight, g its gradient, t the number of the step from 1, b a momentum and u an update before "
    "its rate. m and v are the running means of g and g², and m̂ and v̂ are what bias correction makes of "
    "them. Arguments have the spec's names."
)

_COUPLED = "g ← g + weight_decay · w"
_DECOUPLED = "w ← w · (1 − lr · weight_decay)"
_EPS_AFTER_CORRECTION = "denominator = √v̂ + eps"
_EPS_BEFORE_CORRECTION = "denominator = √v̂ + eps / √(1 − beta2ᵗ)"
_COSINE = "rate = final_lr + (lr − final_lr) · c\nc = (1 + cos(π · p)) / 2"
_PROGRESS = "\np = min((t − 1) / steps, 1)"
_FACTORED = "v = row_var · col_var / normaliser\n"
_RELATIVE = "\nw ← w − rate · max(rms(w), eps2) · u"
_ORTHOGONAL = "\nw ← w − lr · gain · orthogonalised(u)"
_PAIR = "\ns: the last move, y: its change of g"
_SHORTFALL = "\nh[j] = max(0, margin − x[label] + x[j])"
_SHARES = "\nf: an expert's share of the tokens, p: its mean probability"

_LAYERS = (
    Subject(
        "BatchNorm's running variance",
        "running_var tracks var · n / (n − 1)\nn: the values in a channel",
        {"biased-running-variance": "running_var tracks var"},
    ),
    Subject(
        "A normalisation's variance",
        "var = mean((x − mean(x))²)",
        {"norm-one-pass-variance": "var = max(mean(x²) − mean(x)², 0)"},
    ),
    Subject(
        "GroupNorm's groups",
        "group(c) = ⌊c · groups / channels⌋",
        {"groupnorm-interleaved": "group(c) = c mod groups"},
    ),
    Subject("Leaky ReLU at 0", "f′(0) = slope", {"leaky-relu-slope-one-at-zero": "f′(0) = 1"}),
    Subject(
        "Ties in max pooling",
        "of k equal maxima, the first gets g",
        {
            "max-pool-ties-all": "of k equal maxima, each gets g",
            "max-pool-ties-share": "of k equal maxima, each gets g / k",
        },
    ),
    Subject(
        "Adaptive pooling's windows",
        "start(i) = ⌊i · old / new⌋\nend(i) = ⌈(i + 1) · old / new⌉",
        {
            "adaptive-pool-fixed-window": "start(i) = i · stride\n"
            "end(i) = old − (new − 1 − i) · stride\nstride = ⌊old / new⌋"
        },
    ),
    Subject(
        "Nearest resizing",
        "y[i] = x[⌊i · old / new⌋]",
        {
            "nearest-in-float32": "y[i] = x[⌊i · (old / new)⌋]\nwith the index in float32",
            "nearest-to-centres": "y[i] = x[⌊(i + ½) · old / new⌋]",
            "nearest-centres-in-float32": "y[i] = x[⌊(i + ½) · (old / new)⌋]\nwith the index in float32",
        },
    ),
    Subject(
        "Cubic resizing without antialias",
        "Keys's kernel with a = −0.75\ncells beyond the edge repeat it",
        {
            "cubic-as-in-pillow": "Keys's kernel with a = −0.5\ncells beyond the edge are left out,\n"
            "and the others' weights sum to 1"
        },
    ),
    Subject(
        "Attention's softmax in float64",
        "p = softmax(scores)",
        {"attention-softmax-in-float32": "p = softmax(float32(scores))"},
    ),
)

_LOSSES = (
    Subject(
        "The mean of a class-weighted loss",
        "loss = Σ weight · ℓ / Σ weight\nℓ: the loss of one label",
        {"weighted-mean-over-labels": "loss = Σ weight · ℓ / count(labels)\nℓ: the loss of one label"},
    ),
    Subject(
        "The multi-class margin loss",
        "loss = Σ h[j] / classes, over j ≠ label" + _SHORTFALL,
        {"margin-of-worst-class": "loss = max h[j], over j ≠ label" + _SHORTFALL},
    ),
    Subject(
        "A triplet's distance",
        "distance = √(Σ (x − y + eps)²)",
        {"triplet-eps-inside-root": "distance = √(eps + Σ (x − y)²)"},
    ),
    Subject(
        "The experts' balancing loss",
        "loss = balance · experts · Σ f · p\nfor each layer, and these are summed" + _SHARES,
        {
            "balance-pooled-over-layers": "loss = balance · experts · Σ f · p\n"
            "once, over the tokens of all layers" + _SHARES
        },
    ),
)

_OPTIMIZERS = (
    Subject(
        "SGD's first step with momentum",
        "w₁ = w₀ − lr · g",
        {"first-step-dampened": "w₁ = w₀ − lr · (1 − dampening) · g"},
    ),
    Subject(
        "SGD's momentum",
        "b ← momentum · b + g\nw ← w − lr · b",
        {"rate-inside-velocity": "b ← momentum · b + lr · g\nw ← w − b"},
    ),
    Subject("SGD's weight decay", _COUPLED, {"sgd-decay-outside-momentum": _DECOUPLED}),
    Subject("Adam's weight decay", _COUPLED, {"adam-decay-decoupled": _DECOUPLED}),
    Subject(
        "Weight decay in other adaptive optimizers",
        _COUPLED + "\nLAMB: u ← u + weight_decay · w\nAdafactor: rms(w) is from before the decay",
        {"decay-before-step": _DECOUPLED + "\nand then the step, from that w"},
    ),
    Subject(
        "Bias correction in Adam and Adamax",
        "m̂ = m / (1 − beta1ᵗ)\nAdam: v̂ = v / (1 − beta2ᵗ)",
        {"no-bias-correction": "m̂ = m\nAdam: v̂ = v"},
    ),
    Subject(
        "Adam's denominator", _EPS_AFTER_CORRECTION, {"adam-eps-before-correction": _EPS_BEFORE_CORRECTION}
    ),
    Subject(
        "AMSGrad's maximum",
        "peak ← max(peak, v)\nv̂ = peak / (1 − beta2ᵗ)",
        {"amsgrad-after-correction": "peak ← max(peak, v / (1 − beta2ᵗ))\nv̂ = peak"},
    ),
    Subject(
        "Adamax's denominator",
        "peak ← max(beta2 · peak, |g| + eps)\nw ← w − lr · m̂ / peak",
        {"adamax-eps-outside": "peak ← max(beta2 · peak, |g|)\nw ← w − lr · m̂ / (peak + eps)"},
    ),
    Subject(
        "NAdam's momentum schedule",
        "μ(t) = beta1 · (1 − 0.96^(0.004 · t) / 2)\n0.004 is momentum_decay",
        {
            "nadam-constant-momentum": "μ(t) = beta1",
            "nadam-momentum-decay-1": "μ(t) = beta1 · (1 − 0.96ᵗ / 2)",
        },
    ),
    Subject(
        "RAdam's denominator", _EPS_BEFORE_CORRECTION, {"radam-eps-after-correction": _EPS_AFTER_CORRECTION}
    ),
    Subject(
        "Adagrad's denominator",
        "sum ← sum + g²\nw ← w − lr · g / (√sum + eps)",
        {"adagrad-eps-inside-root": "sum ← sum + g²\nw ← w − lr · g / √(sum + eps)"},
    ),
    Subject("RMSprop's denominator", "u = g / (√v + eps)", {"rmsprop-eps-inside-root": "u = g / √(v + eps)"}),
    Subject(
        "RMSprop's momentum",
        "b ← momentum · b + u\nw ← w − lr · b",
        {"rmsprop-rate-inside-momentum": "b ← momentum · b + lr · u\nw ← w − b"},
    ),
    Subject(
        "Rprop's memory",
        "prev ← g\nor 0 where the sign changed",
        {"rprop-remembers-step": "prev ← step_size · sign(g)\nor 0 where the sign changed"},
    ),
    Subject(
        "Rprop's limits",
        "min_step ≤ step_size ≤ max_step\nis enforced in every step",
        {"rprop-limits-changes-only": "min_step ≤ step_size ≤ max_step\nis enforced where g · prev ≠ 0"},
    ),
    Subject(
        "Adafactor's factored weights",
        "v is factored if w has two axes or more",
        {"adafactor-small-unfactored": "v is factored if w has two axes of 128 or more"},
    ),
    Subject(
        "Adafactor's eps",
        "v tracks g²\nu = g / √max(v, eps1²)\nv's normaliser is at least eps1",
        {"adafactor-eps-added": "v tracks g² + eps1²\nu = g / √v"},
    ),
    Subject(
        "Adafactor's normaliser",
        _FACTORED + "normaliser = mean(row_var)",
        {
            "adafactor-shorter-factor": _FACTORED + "normaliser = mean(the shorter of the two)",
            "adafactor-transposed": _FACTORED + "normaliser = mean(col_var)",
        },
    ),
    Subject(
        "Adafactor's rate",
        "rate = min(lr, 1 / √t)" + _RELATIVE,
        {
            "adafactor-rate-uncapped": "rate = lr" + _RELATIVE,
            "adafactor-rate-ignored": "rate = min(0.01, 1 / √t)" + _RELATIVE,
        },
    ),
    Subject(
        "Adafactor's weight decay",
        _DECOUPLED,
        {
            "decay-without-rate": "w ← w · (1 − weight_decay)",
            "adafactor-decay-scaled": "w ← w · (1 − size · weight_decay)\nsize = rate · max(rms(w), eps2)",
        },
    ),
    Subject(
        "Muon's direction",
        "u = momentum · m + (1 − momentum) · g\nwithout nesterov, u = m",
        {
            "muon-bias-corrected": "u = momentum · m / (1 − momentumᵗ⁺¹)\n"
            "+ (1 − momentum) · g / (1 − momentumᵗ)\nwithout nesterov, u = m / (1 − momentumᵗ)"
        },
    ),
    Subject(
        "Muon's eps",
        "u ← u / max(‖u‖, eps)",
        {
            "muon-eps-added": "u ← u / (‖u‖ + eps)",
            "muon-eps-added-to-sum": "u ← u / (‖u‖ + (1 − momentum) · eps)",
        },
    ),
    Subject(
        "Muon's gain",
        "gain = √max(1, outputs / inputs)" + _ORTHOGONAL,
        {"muon-without-gain": "gain = 1" + _ORTHOGONAL},
    ),
    Subject("Muon's weight decay", _DECOUPLED, {"muon-decay-coupled": _COUPLED}),
    Subject(
        "L-BFGS's first step",
        "w₁ = w₀ − lr · g / max(‖g‖₁, 1)",
        {"lbfgs-first-step-by-l2-norm": "w₁ = w₀ − lr · g / max(‖g‖₂, 1)"},
    ),
    Subject(
        "L-BFGS's history",
        "(s, y) is kept if s · y > 1e-10" + _PAIR,
        {"lbfgs-keeps-every-pair": "every (s, y) is kept" + _PAIR},
    ),
    Subject(
        "L-BFGS's tolerances",
        "w ← w − lr · u, unless\nmax |g| < 1e-7 or g · u < 1e-9",
        {"lbfgs-never-stalls": "w ← w − lr · u, always"},
    ),
)

_LOOP = (
    Subject(
        "A parameter without a gradient",
        "w, its slots and its t stay as they are",
        {
            "unused-parameters-updated": "g = 0, and the step is taken",
            "unused-parameters-counted": "w and its slots stay, but t ← t + 1",
        },
    ),
    Subject(
        "Clipping by norm",
        "g ← g · min(limit / (‖g‖ + 1e-6), 1)",
        {"clip-without-eps": "g ← g · min(limit / ‖g‖, 1)"},
    ),
    Subject(
        "A cosine schedule's end",
        _COSINE + "\np = (t − 1) / steps",
        {"cosine-stays-at-end": _COSINE + _PROGRESS},
    ),
    Subject(
        "A warm-up's rounding",
        "rate = lr · (start + (1 − start) · p)" + _PROGRESS,
        {"warmup-down-from-peak": "rate = lr − lr · (1 − start) · (1 − p)" + _PROGRESS},
    ),
    Subject(
        "A schedule under accumulation",
        "rate = schedule(t − 1)",
        {"schedule-counts-micro-batches": "rate = schedule(k · t − 1)\nk: the micro-batches in a step"},
    ),
    Subject(
        "The loss scale's interval",
        "it grows after growth_interval clean steps",
        {"scale-grows-late": "it grows after growth_interval + 1 clean steps"},
    ),
    Subject(
        "The loss scale's factors",
        "growth: scale ← scale · growth_factor\noverflow: scale ← scale · backoff_factor",
        {"scale-doubles-and-halves": "growth: scale ← scale · 2\noverflow: scale ← scale / 2"},
    ),
    Subject(
        "An overflow with several optimizers",
        "every optimizer skips the step",
        {"overflow-skips-one-optimizer": "only an optimizer with a non-finite g skips the step"},
    ),
    Subject(
        "The first average of the weights",
        "average₁ = w₁",
        {"ema-first-update-blended": "average₁ = decay · w₀ + (1 − decay) · w₁"},
    ),
    Subject(
        "Running statistics across ranks",
        "each rank keeps its own",
        {"buffers-from-first-rank": "each rank takes rank 0's before a step"},
    ),
)

SUBJECTS = (*_LAYERS, *_LOSSES, *_OPTIMIZERS, *_LOOP)
SUBJECT_OF = {fault: subject for subject in SUBJECTS for fault in subject.instead}
