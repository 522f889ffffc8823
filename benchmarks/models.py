"""Times whole models, with random weights, before and after `cukern.torch.patch`."""

import argparse
import copy
import json
import math
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from time import perf_counter

import torch
import transformers
from torch import Tensor, nn

from benchmarks import measure, workers
from benchmarks.results import Record
from benchmarks.suites import Settings
from cukern.torch import patch

Step = Callable[[], Tensor]

LEVEL = {"torch": 1.0}
SECONDS_PER_CASE = 0.6

# Those of Llama 3.2 1B. BERT's configuration defaults to BERT-base.
LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
}


def prefill(model: nn.Module, ids: Tensor) -> Step:
    return torch.no_grad()(lambda: model.base_model(ids).last_hidden_state)


@torch.no_grad()
def decode(model: nn.Module, ids: Tensor) -> Step:
    """The last token, after the others. It leaves the cache as it was."""
    cache, token = transformers.DynamicCache(), ids[:, -1:]
    model.base_model(ids[:, :-1], None, None, cache)  # Versions differ in the keyword for a cache.

    @torch.no_grad()
    def step() -> Tensor:
        logits = model(token, None, None, cache).logits
        cache.crop(-1)
        return logits

    return step


def train(model: nn.Module, ids: Tensor) -> Step:
    """Forward, backward and a step of AdamW, at a rate of 0 so that the two models stay alike."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> Tensor:
        output = model(ids, labels=ids)
        output.loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return output.logits.detach()

    return step


# For each model, its tasks with their batch and sequence sizes.
TASKS = {
    "BERT-base": [
        (prefill, 1, 128),
        (prefill, 64, 512),
        (train, 8, 128),
        (train, 32, 512),
    ],
    "Llama 1B": [
        (prefill, 1, 128),
        (prefill, 4, 2048),
        (decode, 1, 512),
        (decode, 32, 512),
        (train, 1, 512),
        (train, 2, 2048),
    ],
}


def _build(name: str, smoke: bool) -> nn.Module:
    kind = transformers.AutoModelForCausalLM
    if name.startswith("BERT"):
        kind = transformers.AutoModelForMaskedLM
        config = transformers.BertConfig(**TINY if smoke else {})
    else:
        config = transformers.LlamaConfig(**LLAMA | TINY if smoke else LLAMA)
    with torch.device("cpu" if smoke else "cuda"):
        return kind.from_config(config, dtype=torch.bfloat16)


def _check(steps: dict[str, Step]) -> dict[str, str]:
    """Two roundings of the same model drift apart layer by layer, so this compares whole arrays."""
    results = []
    for step in steps.values():
        torch.manual_seed(0)  # For dropout.
        results.append(step().float())
    expected, actual = results
    drift = float((actual - expected).norm() / expected.norm())
    return {} if drift < 0.1 else {"ck/torch": f"the result is {drift:.0%} from the original's"}


def _times(steps: dict[str, Step], errors: dict[str, str], seconds: float) -> dict[str, float]:
    """The medians of as many races as begin within `seconds`: a model's time is the noisier."""
    races, end = [], perf_counter() + seconds
    while not races or perf_counter() < end:
        races.append(measure.race({key: repeat(step) for key, step in steps.items()}, errors))
    timed = [key for key in steps if all(key in race for race in races)]
    return {key: statistics.median(race[key] for race in races) for key in timed}


def cases(smoke: bool) -> Iterator[Record]:
    for name, tasks in TASKS.items():
        torch.manual_seed(0)
        original = _build(name, smoke)
        models = {"torch": original, "ck/torch": copy.deepcopy(original)}
        patch(models["ck/torch"])
        for task, batch, length in tasks:
            shape = (2, 4) if smoke else (batch, length)
            ids = torch.randint(original.config.vocab_size, shape, device=original.device)
            steps = {key: task(model.train(task is train), ids) for key, model in models.items()}
            errors = _check(steps)
            times = _times(steps, errors, 0 if smoke else SECONDS_PER_CASE)
            label = f"{name} {task.__name__} bf16 {shape[0]}x{shape[1]}"
            yield {"name": label, "times": times, "errors": errors, "bytes": None, "targets": LEVEL}


def main() -> int:
    """The exit status is 1 if a patched model's result was wrong."""
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("build/benchmarks"), help="folder for models.json")
    add("--smoke", action="store_true", help="tiny models on the CPU: checks, but no useful times")
    options = parser.parse_args()
    if options.smoke:
        os.environ["CUKERN_SIMULATE"] = "1"
    elif not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --smoke runs tiny models on the CPU")

    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for each shape.
    bench = workers.Bench(Settings((), "", options.smoke, 0, 0))
    run: Record = {"machine": bench.machine(), "copy": None, "seed": 0, "cases": [], "figures": []}
    run["machine"]["versions"]["transformers"] = transformers.__version__
    options.output.mkdir(parents=True, exist_ok=True)
    print(f"{'milliseconds':36}{'before':>9}{'after':>9}{'speed':>8}")
    for case in cases(options.smoke):
        before, after = (case["times"].get(key, math.nan) / 1e3 for key in ("torch", "ck/torch"))
        failures = "".join(f"  FAILED {key}: {text}" for key, text in case["errors"].items())
        line = f"{case['name']:36}{before:9.2f}{after:9.2f}{before / after:7.2f}x{failures}"
        print(line, flush=True)
        run["cases"].append(case)
        (options.output / "models.json").write_text(json.dumps(run, indent=1) + "\n")
    return any(case["errors"] for case in run["cases"])


if __name__ == "__main__":
    sys.exit(main())
