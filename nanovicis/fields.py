"""Departures in sampling. Each makes or wraps the field that `flow_sample` follows, so that its loop stays Euler's."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from model import CLAMP_TIME, Field, Velocity, guided, velocities
from nanovicis.presets import Config


def make_field(velocity: Velocity, conditions: list[Tensor], guidance: float, config: Config) -> Field:
    """For one call of `flow_sample`. With the paper's settings it is `guided`, and no more."""
    field = (guided_keeping_brightness if config.keep_brightness else guided)(velocity, conditions, guidance)
    if config.guide_until < 1:
        field = switched(field, guided(velocity, conditions, 1), config.guide_until)
    if config.predict_target and not config.sample_past_clamp:  # later velocities are too slow, and noise would stay
        field = continued_after(field, CLAMP_TIME, linearly=config.two_step)
    return adams_bashforth(field) if config.two_step else field


def guided_keeping_brightness(velocity: Velocity, conditions: list[Tensor], scale: float) -> Field:
    """The guidance term is projected off the predicted image, as in APG (Sadat et al., 2025)."""

    def field(x: Tensor, t: float) -> Tensor:
        unconditional, conditional = velocities(velocity, conditions, x, t)
        guidance_term = (scale - 1) * (conditional - unconditional)
        image = x + (1 - t) * conditional + 1  # measured from black, which is -1
        image = F.normalize(image.flatten(1), dim=1).view_as(x)
        return conditional + guidance_term - (guidance_term * image).sum((1, 2, 3), keepdim=True) * image

    return field


def switched(early: Field, late: Field, time: float) -> Field:
    return lambda x, t: early(x, t) if t < time else late(x, t)


def adams_bashforth(field: Field) -> Field:
    """The velocity half a step ahead, extrapolated from the last two: second order, at no further cost."""
    history: list[Tensor] = []

    def ahead(x: Tensor, t: float) -> Tensor:
        history.append(field(x, t))
        return history[-1] if len(history) == 1 else 1.5 * history[-1] - 0.5 * history[-2]

    return ahead


def continued_after(field: Field, time: float, linearly: bool) -> Field:
    """One long last step: after `time` the network is not asked. Its velocity stays, or goes on changing as it did."""
    history: list[Tensor] = []

    def continued(x: Tensor, t: float) -> Tensor:
        if t <= time:
            history.append(field(x, t))
        else:
            history.append(2 * history[-1] - history[-2] if linearly else history[-1])
        return history[-1]

    return continued


def reporting(field: Field, on_step: Callable[[], object]) -> Field:
    """For a progress bar."""

    def reported(x: Tensor, t: float) -> Tensor:
        on_step()
        return field(x, t)

    return reported
