"""What a run stores for a reader: formulas, translations, the bugs' scripts and how to install."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec

import pytest
from harness import conformance
from manual import ROOT, blocks

from conformance import spec
from conformance.cases import catalogue
from conformance.errors import InputError
from conformance.faults import FAULTS
from conformance.faults.written import SUBJECT_OF, SUBJECTS
from conformance.runner.guide import bug, differences, guide, scripts_beside
from conformance.runner.known_bugs import read_declarations
from conformance.spec.declarations import Convention, Declarations, Setting

FILES = {path.parent.name: path for path in ROOT.glob("adapters/*/declarations.toml")}
DECLARED = {name: read_declarations(path) for name, path in FILES.items()}
TRANSLATIONS = [each for declared in DECLARED.values() for each in declared.translation]
STANDARD = {each.subject: each.standard for each in TRANSLATIONS}


def guide_of(backend, device="cpu", **versions):
    name = backend.partition("_")[0]
    return guide(DECLARED[name], [FILES[name]], Setting(backend, device, "eager", versions))


def named(found):
    return {each.fault for each in found.differences} | {each.name for each in found.bugs}


def test_every_declared_convention_has_formulas():
    assert {each.fault for declared in DECLARED.values() for each in declared.convention} <= SUBJECT_OF.keys()


def test_each_written_fault_exists_and_has_one_subject():
    counts = Counter(fault for subject in SUBJECTS for fault in subject.instead)
    assert counts.keys() <= FAULTS.keys()
    assert set(counts.values()) == {1}


def test_the_formulas_of_a_subject_differ_and_are_short_plain_text():
    groups = [(subject.standard, *subject.instead.values()) for subject in SUBJECTS]
    for formulas in groups + [(each.standard, each.formula) for each in TRANSLATIONS if each.formula]:
        assert len(set(formulas)) == len(formulas)
        for formula in formulas:
            assert 1 <= len(formula.splitlines()) <= 3
            assert max(map(len, formula.splitlines())) <= 60
            assert "`" not in formula


def test_a_subject_has_one_standard_formula():
    of_faults = {subject.title: subject.standard for subject in SUBJECTS}
    assert len(of_faults) == len(SUBJECTS)
    assert [each for each in TRANSLATIONS if each.standard != (STANDARD | of_faults)[each.subject]] == []


def test_a_backend_translates_a_subject_once_and_without_links():
    for declared in DECLARED.values():
        assert len({each.subject for each in declared.translation}) == len(declared.translation)
    assert [each for each in TRANSLATIONS if "](" in each.how] == []


def test_a_translation_with_one_formula_is_refused(tmp_path):
    (path := tmp_path / "ours.toml").write_text('[[translation]]\nsubject = "a"\nhow = "b"\nformula = "c"')
    with pytest.raises(InputError, match="both `standard` and `formula`"):
        read_declarations(path)


def test_a_fault_without_a_written_formula_is_shown_by_its_summary():
    (shown,) = differences(Declarations((Convention(fault="mse-halved", summary="ours"),)))
    assert (shown.subject, shown.standard, shown.formula) == ("mse-halved", "", FAULTS["mse-halved"].summary)


def test_what_is_fixed_in_the_version_of_the_run_is_left_out():
    fixed = {"biased-running-variance", "float64-scalars"}
    assert named(guide_of("mlx", mlx="0.32.0")) - named(guide_of("mlx", mlx="0.32.1")) == fixed


def test_what_is_of_another_device_or_backend_is_left_out():
    assert "max-pool-ties-all" in named(guide_of("megengine")) - named(guide_of("megengine", "cuda:1"))
    on_jax, on_torch = named(guide_of("keras_jax")), named(guide_of("keras_torch"))
    assert {"unused-parameters-updated", "float64-schedule"} <= on_jax - on_torch
    assert {"unused-parameters-counted", "tied-head-float32"} <= on_torch - on_jax


def test_what_is_of_another_mode_stays_and_names_it():
    (shown,) = (each for each in guide_of("torch").differences if each.fault == "buffers-from-first-rank")
    assert shown.modes == "`ddp`, `zero`"


def test_the_adapters_scripts_and_formulas_are_stored_as_they_are():
    for name, declared in DECLARED.items():
        scripts = scripts_beside(FILES[name])
        for each in (each for each in declared.bug if each.name in scripts):
            assert bug(each, scripts[each.name]).script == scripts[each.name].read_text("utf-8")
        for each, shown in zip(declared.translation, differences(declared), strict=False):
            assert (shown.standard, shown.formula, shown.remedy) == (each.standard, each.formula, each.how)


@pytest.mark.slow
def test_a_users_own_file_and_script_get_into_the_run_without_their_paths(tmp_path):
    symptom, translation, install = blocks("docs/declarations.md", "toml")
    (folder := tmp_path / "our files" / "bugs").mkdir(parents=True)
    (folder / "skipped-bias.py").write_text(f'print(open("{tmp_path}/data.txt"))\n', "utf-8")
    wheel = f"install = 'pip install $packages {tmp_path}/ours.whl'\n"
    note = f"[[translation]]\nsubject = 'Data'\nhow = 'see {tmp_path}/notes.txt'\n"
    old = '[[bug]]\nname = "old"\nsummary = "gone"\nerror = "gone"\nversions = "numpy<1"\n'
    text = "\n".join([wheel, symptom, translation, note, old])
    (path := folder.with_name("ours.toml")).write_text(text, "utf-8")
    done = conformance("run", "numpy", "-k", "sgd/mlp", "--known-bugs", path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    stored = (tmp_path / "results" / "numpy-cpu" / "run.json").read_text("utf-8")
    assert tmp_path.name not in stored
    found = json.loads(stored)["guide"]
    assert re.fullmatch(r"pip install numpy==\S+ …/ours.whl", found["install"])
    assert [each["subject"] for each in found["differences"]] == ["BatchNorm's momentum", "Data"]
    assert [(each["name"], each["script"]) for each in found["bugs"]] == [
        ("skipped-bias", 'print(open("…/data.txt"))\n')
    ]
    path.write_text(install, "utf-8")
    assert read_declarations(path).install


@pytest.mark.parametrize(
    ("backend", "versions", "command"),
    [
        ("torch", {"torch": "2.13.0+cpu"}, "pip install torch==2.13.0"),
        ("torch", {}, ""),
        ("mlx", {"mlx": "0.32.5"}, 'pip install "mlx[cpu]==0.32.5"'),
        ("keras_jax", {"keras": "3.16.0", "jax": "0.10.2"}, "pip install keras==3.16.0 jax==0.10.2 scipy"),
        (
            "megengine",
            {"megengine": "1.13.0"},
            'python3.10 -m pip install megengine==1.13.0 "numpy<2" "setuptools<81"',
        ),
        (
            "torchrec",
            {"torchrec": "1.8.0", "torch": "2.13.0+cpu"},
            "pip install torch==2.13.0 pyre-extensions tensordict torchmetrics==1.0.3 tqdm && "
            "pip install --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0",
        ),
    ],
)
def test_the_command_to_install(backend, versions, command):
    assert guide_of(backend, **versions).install == command


def test_a_later_command_replaces_the_adapters_and_may_name_any_package():
    declared = Declarations(install="first") + Declarations(install="get $our_lib $$HOME $other")
    assert guide(declared, [], Setting("x", "cpu", "eager", {"our-lib": "1.0"})).install == (
        "get 1.0 $HOME $other"
    )


IMPORTS = {
    "torch": "import torch; from torch import nn, optim",
    "jax": "import optax as optim; from flax import linen as nn; from flax.training import dynamic_scale",
    "keras": "import keras; from keras import layers as nn, optimizers as optim",
    "mlx": "from mlx import nn, optimizers as optim",
    "megengine": "from megengine import amp, module as nn, optimizer as optim",
}
# For each number in a formula, the argument that has it as its default. By backend, in the order of IMPORTS;
# empty where a backend has no such thing.
DEFAULTS = {
    "BatchNorm's momentum": (
        "nn.BatchNorm2d:momentum", "nn.BatchNorm:momentum", "nn.BatchNormalization:momentum",
        "nn.BatchNorm:momentum", "nn.BatchNorm2d:momentum",
    ),
    "BatchNorm's default eps": (
        "nn.BatchNorm2d:eps", "nn.BatchNorm:epsilon", "nn.BatchNormalization:epsilon", "nn.BatchNorm:eps",
        "nn.BatchNorm2d:eps",
    ),
    "LayerNorm's default eps": (
        "nn.LayerNorm:eps", "nn.LayerNorm:epsilon", "nn.LayerNormalization:epsilon", "nn.LayerNorm:eps",
        "nn.LayerNorm:eps",
    ),
    "GroupNorm's default eps": (
        "nn.GroupNorm:eps", "nn.GroupNorm:epsilon", "nn.GroupNormalization:epsilon", "nn.GroupNorm:eps",
        "nn.GroupNorm:eps",
    ),
    "RMSNorm's default eps": ("", "nn.RMSNorm:epsilon", "nn.RMSNormalization:epsilon", "nn.RMSNorm:eps", ""),
    "Leaky ReLU's default slope": (
        "nn.LeakyReLU:negative_slope", "nn.leaky_relu:negative_slope",
        "nn.LeakyReLU:negative_slope keras.activations.leaky_relu:negative_slope",
        "nn.LeakyReLU:negative_slope", "nn.LeakyReLU:negative_slope",
    ),
    "Adam's default eps": (
        "optim.Adam:eps", "optim.adam:eps", "optim.Adam:epsilon", "optim.Adam:eps", "optim.Adam:eps",
    ),
    "AdamW's default weight decay": (
        "optim.AdamW:weight_decay", "optim.adamw:weight_decay", *["optim.AdamW:weight_decay"] * 3,
    ),
    "Muon's default weight decay": (
        "optim.Muon:weight_decay", "optim.contrib.muon:weight_decay", *["optim.Muon:weight_decay"] * 2, "",
    ),
    "Muon's default eps": ("optim.Muon:eps", "optim.contrib.muon:eps", "optim.Muon:epsilon", "", ""),
    "LAMB's default eps": ("", "optim.lamb:eps", "optim.Lamb:epsilon", "", ""),
    "Lion's default weight decay": ("", "optim.lion:weight_decay", *["optim.Lion:weight_decay"] * 2, ""),
    "Adagrad's defaults": (
        "optim.Adagrad:eps optim.Adagrad:initial_accumulator_value",
        "optim.adagrad:eps optim.adagrad:initial_accumulator_value",
        "optim.Adagrad:epsilon optim.Adagrad:initial_accumulator_value", *["optim.Adagrad:eps"] * 2,
    ),
    "Adadelta's defaults": (
        "optim.Adadelta:rho optim.Adadelta:eps", "optim.adadelta:rho optim.adadelta:eps",
        "optim.Adadelta:rho optim.Adadelta:epsilon", "optim.AdaDelta:rho optim.AdaDelta:eps",
        "optim.Adadelta:rho optim.Adadelta:eps",
    ),
    "RMSprop's defaults": (
        "optim.RMSprop:alpha optim.RMSprop:eps", "optim.rmsprop:decay optim.rmsprop:eps",
        "optim.RMSprop:rho optim.RMSprop:epsilon", "optim.RMSprop:alpha optim.RMSprop:eps", "",
    ),
    "The default loss scale": (
        "torch.amp.GradScaler:init_scale", "dynamic_scale.DynamicScale:scale",
        "optim.LossScaleOptimizer:initial_scale", "", "amp.GradScaler:init_scale",
    ),
}  # fmt: skip
# The defaults that a formula states in other words than a number
SWITCHES = {
    "torch": {"nn.GELU:approximate": "none", "nn.RMSNorm:eps": 0, "nn.AvgPool2d:count_include_pad": True},
    "jax": {"nn.gelu:approximate": True, "nn.avg_pool:count_include_pad": True, "optim.adafactor:eps": 1e-30},
    "keras": {
        "keras.activations.gelu:approximate": False,
        "keras.ops.gelu:approximate": True,
        "optim.Adafactor:epsilon_1": 1e-30,
        "optim.Muon:rms_rate": 0.2,
        "keras.losses.SparseCategoricalCrossentropy:from_logits": False,
    },
    "mlx": {"nn.GELU:approx": "none", "optim.Adafactor:eps": [1e-30, 1e-3]},
    "megengine": {"nn.AvgPool2d:mode": "average_count_exclude_padding"},
}


def numbers_in(formula):
    return [float(number) for number in re.findall(r"= (\d[-.\de]*)$", formula, re.MULTILINE)]


def test_a_translated_formula_names_a_case():
    assert {each.case for each in TRANSLATIONS if each.formula} <= catalogue().keys()


def test_every_stated_default_is_pinned():
    assert {subject for subject, standard in STANDARD.items() if numbers_in(standard)} == DEFAULTS.keys()
    assert numbers_in(STANDARD["Lion's default weight decay"]) == [spec.Lion(lr=1).weight_decay]


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=[pytest.mark.megengine] * (name == "megengine")) for name in IMPORTS]
)
def test_the_stated_defaults_are_the_frameworks(backend):
    """Also where it has no translation, since a report then shows it with the standard default."""
    if not find_spec(backend):
        pytest.skip(f"needs {backend}")
    formulas = STANDARD | {each.subject: each.formula for each in DECLARED[backend].translation}
    stated = dict(SWITCHES[backend])
    for subject, places in DEFAULTS.items():
        arguments = dict(zip(IMPORTS, places, strict=True))[backend].split()
        stated |= zip(arguments, numbers_in(formulas[subject]), strict=False)
    places = (place.split(":") for place in stated)
    defaults = ", ".join(f"signature({of}).parameters[{name!r}].default or 0" for of, name in places)
    script = (
        f"import json; from inspect import signature; {IMPORTS[backend]}; print(json.dumps([{defaults}]))"
    )
    # In a process of its own, since Keras keeps the backend that it is first imported with.
    variables = os.environ | {"KERAS_BACKEND": "jax" if find_spec("jax") else "torch"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert dict(zip(stated, json.loads(done.stdout), strict=True)) == stated
