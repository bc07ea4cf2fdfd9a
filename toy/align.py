"""Align photos of one kind of face by congealing (Learned-Miller, 2006): warp each until it is like the mean of all.

It prepares data for toy/make_animals.py. Neither training nor a user's query needs it. Its weights and
sizes were tuned by eye: weaker penalties give sharper means, but distort the photos.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CROP = 0.85  # of a photo's side, so that a warp has room to move
STEPS = 60


def parts(tokens: Tensor) -> Tensor:
    """Patch tokens (N, T, D) as maps (N, 24, side, side) of which part lies where, such as an ear or a beak."""
    tokens = F.normalize(tokens - tokens.mean(1, keepdim=True), dim=2)  # what a whole photo shares says nothing of that
    axes = torch.linalg.eigh(tokens.flatten(0, 1).T.cov()).eigenvectors[:, -24:]
    return (tokens @ axes).mT.unflatten(2, (round(tokens.shape[1] ** 0.5), -1))


def edges(photos: Tensor) -> Tensor:
    """Maps (N, 1, 32, 32) of how much lighter each pixel is than those around it. They are finer than the parts."""
    grey = F.interpolate(photos.mean(1, keepdim=True), 32, mode="area")
    return grey - F.avg_pool2d(grey, 7, stride=1, padding=3, count_include_pad=False)


def faces_the_other_way(tokens: Tensor, of_mirror_image: Tensor) -> Tensor:
    """For heads in profile (N,). Mirroring changes all their tokens along one axis, and its sign is the way."""
    changes = (tokens - of_mirror_image).flatten(1)
    return torch.linalg.eigh(changes @ changes.T).eigenvectors[:, -1] > 0


def warped(maps: Tensor, shifts: list[Tensor], side: int) -> Tensor:
    """The middle of each map (N, C, side, side), moved by the sum of its grids of `shifts` (N, 2, n, n)."""
    places = F.affine_grid(CROP * torch.eye(2, 3)[None], [1, 1, side, side], align_corners=False)
    for grid in shifts:
        smooth = F.interpolate(grid - grid.mean(0), side, mode="bilinear", align_corners=True)  # the mean stays put
        places = places + smooth.permute(0, 2, 3, 1)
    return F.grid_sample(maps, places, padding_mode="border", align_corners=False)


def likeness(maps: Tensor) -> Tensor:
    """The mean cosine of the maps with their own mean. The middle counts most."""
    line = torch.linspace(-1, 1, maps.shape[-1])
    window = torch.exp(-1.4 * (line[:, None] ** 2 + line**2))
    return F.normalize((maps * window).flatten(1), dim=1).mean(0).norm()


def congeal(photos: Tensor, part_maps: Tensor) -> Tensor:
    """Aligned photos (N, 3, H, H). Four corners move, turn and scale each, and a finer grid bends it a little."""
    corners, bends = shifts = [torch.zeros(len(photos), 2, n, n, requires_grad=True) for n in (2, 4)]
    adam, edge_maps = torch.optim.Adam(shifts, lr=0.01), edges(photos)
    for step in range(STEPS):
        penalty = 0.6 * corners.square().mean() + 2 * bends.square().mean()
        loss = penalty - likeness(warped(part_maps, shifts, 16))
        if step >= STEPS // 2:  # edges lead the right way only from nearby
            loss = loss - 0.3 * likeness(warped(edge_maps, shifts, 32))
        adam.zero_grad()
        loss.backward()
        adam.step()
    return warped(photos, shifts, photos.shape[-1]).detach()
