"""What is trained: the settings of a run beside the sizes of model.py, and the presets.

Every default is the paper's, and is also what a checkpoint gets that is older than the setting.
"""

import math
from dataclasses import dataclass, replace

from model import Sizes, setting
from nanovicis.files import UserError

RELEASED_NAME = "CompVis/set-learner"


@dataclass(frozen=True)
class Architecture(Sizes):
    """What a checkpoint fixes for good."""

    encoder: str = setting("facebook/dinov2-with-registers-large", "a DINOv2 (hub name or folder), or toy")
    autoencoder: str = setting(
        "stabilityai/sd-vae-ft-ema", "an SD VAE (hub name or folder), pixels, linear, pca or toy"
    )
    encoder_size: int = setting(224, "side of the pictures that the encoder sees", least=1)
    layers: int = setting(1, "layers of a DINOv2 that a feature joins; several are then standardised", least=1)
    image_size: int = setting(256, "side of the pictures that come out", least=1)
    fit_steps: int = setting(0, "steps that fit the toy's autoencoder", least=0)
    patch_tokens: bool = setting(True, "the set learner reads each picture's patch tokens; else its CLS token")
    networks: str = setting("paper", "model.py's networks, or a checkpoint's: released or light", flag=False)


@dataclass(frozen=True)
class Recipe(Architecture):
    """What holds for a whole run."""

    sets: int = setting(80, "context sets a step, over all devices", least=1)
    pairs: int = setting(30, "query-target pairs a set", least=1)
    max_set_size: int = setting(6, "each step draws its set size from 2 to this", least=2, most=20)
    warmup: int = setting(300, "steps of learning-rate warmup", least=0)
    lr_decay: float = setting(0.0, "last share of the steps, with linear decay of the learning rate", least=0)
    weight_decay: float = setting(0.0, "decoupled weight decay, on the matrices that Muon takes or would", least=0)
    noisy_times: bool = setting(False, "draw t as sigmoid(N(-time_shift, 1)), not uniformly")
    time_shift: float = setting(0.7, "with --noisy-times: higher is nearer the noise")
    feature_noise: float = setting(0.0, "noise on context and query features, in units of their deviation", least=0)
    outliers: float = setting(0.0, "share of the training sets in which up to a third is random", least=0, most=1)
    contrastive: bool = setting(False, "add a loss that draws a query's coordinates to its target's")
    hold_out: str = setting("", "a concept to keep out of training: shape+colour, or a node of the tree")
    commonality: bool = setting(False, "the authors' model only: read a set for what it shares, not for how it varies")
    seed: int = setting(0, "seed of the weights, the episodes and the noise", least=0, most=2**32)


@dataclass(frozen=True)
class Config(Recipe):
    """All the settings. A resumed run may change those that are added here."""

    steps: int = setting(74_000, "optimiser steps; 0 suits them to the number of photos", least=0)
    lr: float = setting(1e-4, "Adam's learning rate", above=0)
    muon_lr: float = setting(0.0, "Muon's learning rate, on the hidden matrices; 0 leaves them to Adam", least=0)
    guidance: float = setting(3.0, "default scale of classifier-free guidance in sampling")
    eval_guidance: float = setting(4.0, "default guidance scale in evaluation")
    guide_until: float = setting(1.0, "the time at which guidance ends", flag=False)
    sample_past_clamp: bool = setting(False, "with predict_target: take Euler steps after CLAMP_TIME", flag=False)
    keep_brightness: bool = setting(False, "for --autoencoder pixels: guidance may not brighten or dim a picture")
    flow_steps: int = setting(50, "steps of the solver in sampling", least=1)
    two_step: bool = setting(False, "sample by Adams-Bashforth's rule, which needs fewer steps than Euler's")
    pull: float = setting(
        0.0, "for retrieval: how much a photo's distance from the query's coordinates counts", least=0
    )
    eval_episodes: int = setting(100, "default of eval.py's --episodes; 0 gives about 1,000 results in all", least=0)
    final_score: bool = setting(False, "end the run with its score")
    cache_patches: bool = setting(False, "cache the context's patch tokens; else the encoder runs at every step")
    micro_sets: int = setting(5, "sets in a micro-batch, for gradient accumulation; 0 is all", least=0)
    recompute: bool = setting(False, "activation checkpointing: far less memory, a third more time")
    use_gpu: bool = setting(True, "let --device auto take a GPU")
    threads: int = setting(0, "the most CPU threads; 0 leaves it to torch", least=0)
    step_threads: int = setting(0, "the same for training's steps; small ones crawl on two if a core is busy", least=0)

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return self.latent_channels, self.latent_size, self.latent_size

    @property
    def context_is_cached(self) -> bool:
        return self.cache_patches or not self.patch_tokens

    @property
    def is_slow(self) -> bool:
        """To sample from, as B, L and the authors' model are."""
        return self.width > 256

    def __post_init__(self) -> None:
        if any(width % math.lcm(self.head_dim, 4) for width in (self.width, self.set_width)):
            raise UserError("--width and --set-width must be multiples of --head-dim, and of 4.")
        if (self.encoder == "toy") != (self.autoencoder == "toy"):
            raise UserError("--encoder toy and --autoencoder toy go together.")
        if self.layers > 1 and self.encoder in ("toy", "released"):
            raise UserError(f"The encoder {self.encoder} gives its last layer only: pass --layers 1.")
        if self.orthogonal and self.directions > self.direction_dim:
            raise UserError("Orthogonal --directions cannot be more than --direction-dim.")
        if self.keep_brightness and self.autoencoder != "pixels":
            raise UserError("Only --autoencoder pixels has a brightness to keep: pass --no-keep-brightness.")
        if self.commonality and self.networks != "released":
            raise UserError(f"Only {RELEASED_NAME} has two ways to read a set: leave out --commonality.")
        if self.feature_noise and not self.context_is_cached:
            raise UserError("--feature-noise is added to cached features: pass --cache-patches.")


def suitable_steps(photos: int) -> int:
    """A model that meets a few photos too often learns them by heart."""
    return 100 * round(max(photos, 1) ** (1 / 3))


# fmt: off
LAPTOP = Config(  # what all presets but L share; each departure from the paper is listed in docs/method.md
    encoder="facebook/dinov2-with-registers-small", feature_dim=384,
    set_width=64, set_depth=2, direction_dim=64, orthogonal=True,
    lr=3e-3, muon_lr=0.01, warmup=30, lr_decay=0.5, noisy_times=True, final_score=True, micro_sets=0,
)
SMALL = replace(
    LAPTOP, encoder_size=56, layers=4, image_size=64, latent_size=8, cache_patches=True,
    directions=8, adapter_width=128, width=256, depth=4,
    steps=1400, sets=16, pairs=20, max_set_size=5, weight_decay=0.1, time_shift=0.5, contrastive=True,
    guidance=3.0, eval_guidance=3.0, flow_steps=10, two_step=True, eval_episodes=2,
)
PRESETS = {
    "toy": replace(
        LAPTOP, encoder="toy", autoencoder="toy", encoder_size=36, image_size=36, fit_steps=1700, patch_tokens=False,
        feature_dim=16, latent_channels=16, latent_size=1,
        set_width=32, set_depth=1, centre=True, directions=8, adapter_width=128, width=64, depth=3, head_dim=16,
        steps=1600, sets=32, pairs=26, max_set_size=16, outliers=0.4, lr=0.014, muon_lr=0.016, time_shift=0.0,
        guidance=2.0, eval_guidance=2.0, flow_steps=8, two_step=True, threads=2, step_threads=1, use_gpu=False),
    "animals": replace(
        LAPTOP, autoencoder="linear", encoder_size=140, image_size=64, patch_tokens=False,
        latent_channels=256, latent_size=1,
        directions=8, adapter_width=128, width=192, depth=2, head_dim=32, predict_target=True,
        steps=700, sets=8, pairs=48, max_set_size=5, feature_noise=1.0,
        guidance=3.0, eval_guidance=3.0, flow_steps=20, eval_episodes=20),
    "tiny": replace(
        LAPTOP, autoencoder="pixels", encoder_size=56, image_size=32, latent_channels=3, cache_patches=True,
        adapter_width=128, width=128, depth=2, head_dim=32, patch=8, predict_target=True,
        steps=3000, sets=8, pairs=14, max_set_size=5, time_shift=2.0,
        eval_guidance=3.0, keep_brightness=True, flow_steps=20, eval_episodes=0),
    "small": SMALL,
    "retrieval": replace(
        LAPTOP, autoencoder="pca", encoder_size=168, image_size=128, patch_tokens=False,
        latent_channels=32, latent_size=1,
        directions=8, width=96, depth=2, head_dim=16,
        steps=0, sets=16, pairs=32, max_set_size=7, feature_noise=1.0, outliers=0.3,
        guidance=4.0, flow_steps=4, pull=3.0, eval_episodes=20),
    "B": replace(
        SMALL, encoder=Config.encoder, feature_dim=1024, encoder_size=224, image_size=256, latent_size=32,
        set_width=768, set_depth=12, direction_dim=256, adapter_width=768, width=768, depth=12, head_dim=64,
        steps=100_000, sets=16, pairs=16, max_set_size=6, warmup=300, cache_patches=False,
        guidance=3.0, eval_guidance=4.0, flow_steps=50, two_step=False, eval_episodes=100, final_score=False,
        micro_sets=5),
    "L": Config(),
}
# Early layers keep colour, and blur kinds. Centring hides which things a set shows. Both suit a table, not a tree.
FOR_TABLES = {"retrieval": replace(
    PRESETS["retrieval"], layers=4, contrastive=True, centre=True, directions=16, feature_noise=2.0)}
RELEASED = Config(  # the authors' model; the second line is for fine-tuning it on one GPU
    encoder="released", autoencoder="released", networks="released", encoder_size=256,
    steps=2000, sets=8, pairs=8, lr=2e-5, warmup=100, lr_decay=0.5, micro_sets=1,
)
# fmt: on
