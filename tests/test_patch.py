"""`patch` changes what runs, and neither what comes out nor what else a model can do."""

import copy
import os
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from cukern.torch import _replacements, patch
from tests.support.tensors import DEVICE, jit_trace, randn, randomised, seeded  # noqa: F401

TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


@pytest.fixture(autouse=True)
def all_is_large(monkeypatch):
    monkeypatch.setattr(_replacements, "LARGE", 0)


def patched_copy(model):
    model = copy.deepcopy(model)
    return model, patch(model)


def kernels(launches):
    return {launch.kernel.name.removeprefix("cukern_") for launch in launches}


def tiny(name, **options):
    config = transformers.AutoConfig.for_model(name, **TINY, **options)
    return randomised(transformers.AutoModel.from_config(config)).to(DEVICE)


SINGLES = [
    *(nn.LayerNorm(4, 0.5), nn.RMSNorm(4, 0.5), nn.CELU(2.0), nn.ELU(0.5), nn.Hardshrink(1.0)),
    *(nn.GELU(), nn.GELU("tanh"), nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh(-0.5, 3.0)),
    *(nn.LeakyReLU(-0.25), nn.LogSigmoid(), nn.Mish(), nn.ReLU6(), nn.SELU(), nn.SiLU()),
    *(nn.Softplus(2.0), nn.Softshrink(1.0), nn.Softsign(), nn.Tanhshrink(), nn.Threshold(0.5, 7)),
    *(ACT2FN[name] for name in ("gelu", "gelu_pytorch_tanh", "gelu_new", "silu")),
]


def test_every_single_replacement_has_a_case():
    paths = {f"{type(module).__module__}.{type(module).__name__}" for module in SINGLES}

    assert paths == set(_replacements.SINGLES)


@pytest.mark.parametrize("module", SINGLES, ids=lambda module: type(module).__name__)
def test_single_module_keeps_its_results(launches, module):
    original = randomised(copy.deepcopy(module).to(DEVICE, torch.float64))
    ours, report = patched_copy(original)
    x = 4 * randn(12, 4)

    assert_close(ours(x), original(x))
    assert report.changed == {"": f"{type(module).__name__}: {kernels(launches).pop()}"}


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_single_modules_keep_their_dtypes_under_autocast():
    x = randn(12, 4, dtype=torch.bfloat16)

    for module in SINGLES:
        original = copy.deepcopy(module).to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            assert patched_copy(original)[0](x).dtype == original(x).dtype, module


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bert", {"layer_norm", "add_layer_norm", "gelu"}),
        ("llama", {"rms_norm", "swiglu"}),
        ("qwen3", {"rms_norm", "swiglu"}),
        ("gemma", {"geglu"}),
    ],
)
def test_model_keeps_its_results_and_gradients(launches, name, expected):
    original = tiny(name)
    ours, _ = patched_copy(original)
    ids, gradient = torch.randint(32, (2, 5), device=DEVICE), randn(2, 5, 16).detach().float()

    def run(model):
        torch.manual_seed(1)  # For dropout.
        hidden = model(ids).last_hidden_state
        hidden.backward(gradient)
        found = [p.grad.ravel() for p in model.parameters() if p.grad is not None]
        return hidden, torch.cat(found)

    for actual, wanted in zip(run(ours), run(original)):
        assert_close(actual, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())
    assert {name for name in kernels(launches) if "backward" not in name} == expected


def test_a_small_bert_trains_on_pytorchs_own_kernels(launches, monkeypatch):
    monkeypatch.setattr(_replacements, "_is_small", lambda x: True)
    original = tiny("bert").eval()
    ours, _ = patched_copy(original)
    ids = torch.randint(32, (2, 5), device=DEVICE)

    assert torch.equal(ours(ids).last_hidden_state, original(ids).last_hidden_state)
    assert not launches


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_model_keeps_its_dtypes_under_autocast(name):
    original = tiny(name).eval()
    ours, _ = patched_copy(original)
    ids = torch.randint(32, (2, 5), device=DEVICE)

    with torch.autocast(DEVICE, torch.bfloat16), torch.no_grad():
        actual, expected = (model(ids, output_hidden_states=True) for model in (ours, original))

    assert_close(actual.hidden_states, expected.hidden_states, rtol=0.03, atol=0.03)


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", 1 + 6 * 3),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 1 + 30 * 3),
    ],
)
@torch.no_grad()
def test_trained_model_keeps_its_results(launches, name, kind, expected):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The river froze early, so the ferry stayed in.", return_tensors="pt").input_ids
    before = model(ids.to(DEVICE))[0]

    patch(model)
    after = model(ids.to(DEVICE))[0]

    assert len(launches) == expected
    assert_close(after, before, rtol=0, atol=2e-5 * before.abs().max().item())


def test_report_counts_what_changed_and_a_second_patch_changes_nothing():
    model = tiny("llama")

    report = patch(model)

    assert report.changed["layers.1.mlp"] == "LlamaMLP: swiglu or geglu"
    assert sorted(str(report).splitlines()) == [
        "changed 2 x LlamaMLP: swiglu or geglu",
        "changed 2 x SiLUActivation: silu",
        "changed 5 x LlamaRMSNorm: rms_norm",
    ]
    assert str(patch(model)) == "changed nothing"


class ShiftedLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 1


def with_own_forward(module):
    module.forward = torch.abs
    return module


def mlp(activation="silu"):
    return LlamaMLP(transformers.LlamaConfig(**TINY, hidden_act=activation)).to(DEVICE)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: ShiftedLayerNorm(4), "not recognised"),
        (lambda: GemmaRMSNorm(4), "not recognised"),
        (lambda: Olmo2RMSNorm(4), "not recognised"),
        (nn.PReLU, "not recognised"),
        (nn.ReLU, "PyTorch's needs less memory in training"),
        (lambda: with_own_forward(nn.GELU()), "its forward has been replaced"),
        (lambda: nn.SiLU(inplace=True), "it works in place"),
        (lambda: nn.Softplus(threshold=1), "its threshold changes the result"),
        (lambda: LlamaRMSNorm((2, 4)), "its weight is not a vector"),
        (lambda: mlp("mish"), "its activation has hooks, or no gated form"),
    ],
)
def test_what_cannot_be_vouched_for_is_left(make, reason):
    module = make()
    kind = type(module)

    assert patch(module).left[""] == f"{kind.__name__}: {reason}"
    assert type(module) is kind


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(4), lambda: LlamaRMSNorm(4)])
def test_class_that_another_library_has_changed_is_left(make, monkeypatch):
    patch(make())
    monkeypatch.setattr(type(make()), "forward", lambda self, x: x)

    assert not patch(make()).changed


@pytest.mark.parametrize(
    ("name", "path"),
    [("llama", "layers.0.mlp.act_fn"), ("bert", "encoder.layer.0.output.LayerNorm")],
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_hook_on_a_module_that_would_be_absorbed_still_runs(name, path, when):
    model, seen = tiny(name), []

    if when == "after":
        patch(model)
    model.get_submodule(path).register_forward_hook(lambda *arguments: seen.append(path))
    patch(model)
    model(torch.randint(32, (2, 5), device=DEVICE))

    assert seen == [path]


def test_state_dict_copies_and_pickles(launches):
    model = nn.Sequential(nn.LayerNorm(16, device=DEVICE), mlp())
    state, parameters = model.state_dict(), list(model.parameters())
    x = randn(2, 5, 16, dtype=torch.float32)

    patch(model)

    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert isinstance(model[0], nn.LayerNorm)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        launches.clear()
        result = other(x)
        assert kernels(launches) == {"layer_norm", "swiglu"}
        assert torch.equal(result, model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: jit_trace(model, x, check_trace=False),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.func.vmap(model),
    ],
    ids=["compile", "export", "jit.trace", "fx", "vmap"],
)
def test_tracers_and_transforms_see_pytorch_s_own_operations(launches, transform):
    original = nn.Sequential(nn.LayerNorm(16), nn.GELU(), LlamaRMSNorm(16), mlp()).to(DEVICE)
    example, x = randn(2, 2, 5, 16, dtype=torch.float32).detach()

    transformed = transform(patched_copy(original)[0], example)

    assert_close(transformed(x), original(x))
    assert not launches


def test_meta_tensors_pass_through():
    model, _ = patched_copy(nn.LayerNorm(4, device="meta"))

    assert model(torch.empty(3, 4, device="meta")).is_meta


@pytest.mark.gpu
def test_small_tensors_and_cpu_tensors_go_where_they_are_quickest(launches, monkeypatch):
    monkeypatch.setattr(_replacements, "LARGE", 64)
    model, _ = patched_copy(nn.Sequential(nn.LayerNorm(4), nn.GELU()))

    def launched(rows, device, with_gradients):
        launches.clear()
        with torch.set_grad_enabled(with_gradients):
            model.to(device)(torch.ones(rows, 4, device=device))
        return kernels(launches)

    assert launched(16, "cuda", True) == launched(16, "cuda", False) == {"layer_norm", "gelu"}
    assert launched(15, "cuda", False) == {"layer_norm"}
    assert launched(15, "cuda", True) == launched(16, "cpu", False) == set()


def test_model_must_be_a_module():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        patch({})
