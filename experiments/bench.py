"""Time whole training steps of a preset beside a plain baseline, on random weights and with no dataset.

python experiments/bench.py --model tiny

ours    the step of train.py, on cached features and latents
plain   eager mode, unfused Adam, the encoder on context and queries and the autoencoder on targets at every step
Both run the set learner once a set, in the same --precision.

It also takes the settings of train.py. Here --sets is by default one micro-batch, and --depth is the set learner's too.
"""

import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))
import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from model import VICIS, Batch, flow_sample, guided, setting
from nanovicis.checkpoint import make_model
from nanovicis.cli import from_flags, parse_flags, pick, run_script
from nanovicis.files import refuse_overwriting, write_json
from nanovicis.hardware import Compute, Hardware, limit_threads, pick_compute, should_compile, wrap_blocks
from nanovicis.networks.dinov2 import DINOv2
from nanovicis.networks.frozen import BATCH, Frozen
from nanovicis.networks.sd_vae import VAE
from nanovicis.presets import PRESETS, RELEASED, Config
from nanovicis.training_log import flops_per_set, peak_flops
from train import losses_of, make_optimizers, train_step

MODELS = PRESETS | {"released": replace(RELEASED, encoder="random", autoencoder="random", encoder_size=224)}


@dataclass(frozen=True)
class Options(Hardware):
    model: str = setting("tiny", "a preset, or the authors' model", choices=list(MODELS))
    set_size: int = setting(4, "images in a set", least=2)
    compile: bool | None = setting(None, "use torch.compile; by default where train.py does")
    seconds: float = setting(10, "the least time for which each variant is timed", above=0)
    count_only: bool = setting(False, "count parameters, FLOPs and memory, and run nothing")
    sampling_only: bool = setting(False, "time sampling alone")
    json: Path | None = setting(None, "also save the figures here")


def random_frozen(config: Config, compute: Compute) -> Frozen:
    """Networks of the published shapes. Nothing is downloaded."""
    width = config.feature_dim // config.layers
    vit = {"patch": 14, "width": width, "depth": 24 if width >= 1024 else 12, "heads": width // 64, "registers": 4}
    with (
        mock.patch.object(DINOv2, "load", lambda _, size, n: DINOv2({"size": size, "layers": n, "eps": 1e-6, **vit})),
        mock.patch.object(VAE, "load", lambda _, size: VAE({"size": size, "widths": [128, 256, 512, 512], "depth": 2})),
    ):
        return Frozen(config, compute)


def random_pictures(side: int, *counts: int) -> Tensor:
    return torch.randint(256, (*counts, 3, side, side), dtype=torch.uint8)


def random_batch(config: Config, sets: int, size: int, cached: bool) -> Batch:
    """Its context is tokens if it is `cached` and the preset caches those, and otherwise pictures."""
    pairs = sets, config.pairs
    context = random_pictures(config.encoder_size, sets, size)
    if cached and config.context_is_cached:
        tokens = (config.encoder_size // 14) ** 2 if config.patch_tokens else 1
        context = torch.randn(sets, size, tokens, config.feature_dim)
    target, noise = torch.randn(2, *pairs, *config.latent_shape)
    query, t = torch.randn(*pairs, config.feature_dim), torch.rand(pairs)
    batch = {"context": context, "query": query, "target": target, "noise": noise, "t": t, "keep": t > 0.1}
    return batch | {"target_feature": torch.randn_like(query)} if config.contrastive else batch


def count(config: Config, size: int) -> dict[str, float]:
    """On tensors that have shapes and no data. Modules of such tensors cannot be moved, and need not be."""
    saved = {}  # for the backward pass

    def save(x: Tensor) -> Tensor:
        saved[id(x.untyped_storage())] = x.untyped_storage()
        return x

    with FakeTensorMode(), mock.patch.object(nn.Module, "to", lambda module, _: module):
        frozen = random_frozen(config, Compute(torch.device("cpu"), "bf16"))
        model = make_model(VICIS, config)
        wrap_blocks(model.modules(), False, config.recompute)
        batch = random_batch(config, min(config.micro_sets or config.sets, config.sets), size, cached=True)
        with torch.autograd.graph.saved_tensors_hooks(save, save):
            losses_of(model, frozen, batch)
        flops = config.sets * flops_per_set(model, frozen, batch)
    parameters, encoder = (sum(p.numel() for p in network.parameters()) for network in (model, frozen.encoder))
    # fp32 weights, gradients and Adam's two moments; the encoder; the activations of an eager bf16 step
    memory = 16 * parameters + 4 * encoder + sum(storage.nbytes() for storage in saved.values())
    return {"million_parameters": parameters / 1e6, "gflop_a_step": flops / 1e9, "estimated_gpu_gb": memory / 1e9}


def seconds(work: Callable[[], Tensor], budget: float) -> tuple[float, float]:
    """The time of the first call, which may compile; and the median of those in the next `budget` seconds."""
    times: list[float] = []
    while sum(times[1:]) < budget:
        times.append(timeit.timeit(lambda: work().cpu(), number=1))  # the copy waits for a GPU
    return times[0], statistics.median(times[1:])


def peak_gb(device: torch.device) -> float:
    """Since the process began. The plain step, which runs second, needs more than ours."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def time_training(model: VICIS, frozen: Frozen, options: Options, flops: float) -> dict[str, float]:
    config, compute = frozen.config, frozen.compute
    peak = peak_flops(frozen.device, compute.dtype(config.width))
    compiles = should_compile(options.compile, config.width, frozen.device)
    wrap_blocks([*model.modules(), *frozen.encoder.modules()], compiles, config.recompute)
    queries = random_pictures(config.encoder_size, config.sets * config.pairs)
    targets = queries if frozen.retrieves else random_pictures(config.image_size, len(queries))
    encode = frozen.features if frozen.retrieves else frozen.autoencoder.encode

    def encode_pairs() -> None:
        """The work that the cache saves, beside encoding the context. Only its time matters."""
        frozen.features(queries)
        with compute.autocast(frozen.autoencoder.width):
            for part in targets.split(BATCH):
                encode(part.to(frozen.device))

    def measure(name: str, optimizers: dict[str, Any], cached: bool) -> dict[str, float]:
        batch = random_batch(config, config.sets, options.set_size, cached)

        def step() -> Tensor:
            if not cached:
                encode_pairs()
            return train_step(model, frozen, optimizers, batch, 0)["loss"]

        first, usual = seconds(step, options.seconds)
        return {
            f"seconds_first_step_{name}": first,
            f"seconds_{name}": usual,
            f"utilisation_{name}": flops / usual / peak,  # MFU: what a cache would save is no useful work
            f"peak_memory_gb_{name}": peak_gb(frozen.device),
        }

    ours = measure("ours", make_optimizers(model, config, compute), cached=True)
    adam = torch.optim.Adam(model.parameters(), config.lr, fused=False)
    with torch.compiler.set_stance("force_eager"):
        return ours | measure("plain", {"adam": adam}, cached=False)


@torch.no_grad()
def time_sampling(model: VICIS, config: Config, compute: Compute, budget: float) -> float:
    """One picture's flow, extrapolated from one Euler step with guidance."""
    noise = torch.randn(1, *config.latent_shape, device=compute.device)
    condition = torch.randn(1, config.direction_dim, device=compute.device)
    with compute.autocast(config.width):  # it casts the weights once, as sample.py does
        _, step = seconds(lambda: flow_sample(guided(model.generator, [condition], config.guidance), noise, 1), budget)
    return step * config.flow_steps


def main() -> None:
    flags = parse_flags(__doc__, Options, Config, common=["model", "sets", "pairs"], presets=MODELS)
    options = from_flags(Options, flags)
    refuse_overwriting(options.json, "score")
    preset = MODELS[options.model]
    defaults = {"sets": preset.micro_sets or preset.sets, "set_depth": flags.get("depth", preset.set_depth)}
    config = replace(preset, **pick(Config, defaults | flags))
    config = replace(config, feature_dim=config.layers * config.feature_dim)
    compute = pick_compute(options, config.use_gpu)
    limit_threads(config.step_threads or config.threads)
    name = torch.cuda.get_device_name() if compute.device.type == "cuda" else f"{torch.get_num_threads()} threads"
    device = f"{compute.device} ({name}), {compute.dtype(config.width)}"
    print(f"Preset {options.model}: {config.sets} sets of {options.set_size} x {config.pairs} pairs, on {device}")

    figures = count(config, options.set_size)
    if not options.count_only:
        model = make_model(VICIS, config).to(compute.device)
        if not options.sampling_only:
            figures |= time_training(model, random_frozen(config, compute), options, 1e9 * figures["gflop_a_step"])
        figures["seconds_to_sample_a_latent"] = time_sampling(model, config, compute, options.seconds)
    for key, value in figures.items():
        print(f"  {key.replace('_', ' '):30}{value:12.4g}")
    if options.json:
        write_json(options.json, {"model": options.model, "device": device, **figures}, "score")


if __name__ == "__main__":
    run_script(main, "lower --sets, --pairs or --micro-sets, or add --recompute")
