"""Checkpoints of formats 1 to 4, converted as they load."""

import csv
import re
from typing import Any

import torch

from nanovicis.datasets.images import CELLS
from nanovicis.presets import PRESETS, RELEASED

Contents = dict[str, Any]  # of a checkpoint's file


def from_format_1(old: Contents) -> Contents:
    """Settings that it lacks get the values that it ran with."""
    config = old["config"]
    full = config["patch_tokens"]
    config |= {"patch": 2, "time_shift": 0.7, "micro_sets": 5 if full else 0}
    config["eval_episodes"] = 100 if full else 20 if config["autoencoder"] == "pca" else 2
    config["final_score"] = old["dataset"] == "toy" and config["autoencoder"] != "pca"
    if config["autoencoder"] == "toy":
        config |= {"encoder": "toy-1", "autoencoder": "toy-1", "threads": 1, "use_gpu": False}
    weights = {re.sub(r"^sit\.", "generator.", name): tensor for name, tensor in old["weights"].items()}
    fitted = {f"autoencoder.{name}": tensor for name, tensor in old["fitted"].items()}
    return old | {"weights": weights, "fitted": fitted, "photos": None, "earlier": None}


def from_format_2(old: Contents) -> Contents:
    config = old["config"]
    config.pop("compile", None)
    config["lr_decay"] = config.pop("decay")
    if config["encoder"] == "released":
        config["networks"] = "released"
    elif not config["patch_tokens"] and old["kind"] != "VisualPrompting":
        config["networks"] = "light"
    photos = old["photos"] or {}
    earlier = torch.cat([torch.zeros(0, dtype=torch.int64), *(old["earlier"] or ())])
    learned = torch.cat([earlier, *photos.values()]).unique()
    if "training" in old:
        from_scratch = old["earlier"] is not None and not len(earlier) and old["preset"] != "released"
        old["training"] |= {"machine": {}, "precision": None, "origin": {} if from_scratch else None, "others": None}
    new = {"networks": {}, "table": None, "photos": photos, "learned": learned}
    return old | new | {"looks": torch.zeros(len(learned), CELLS).byte(), "unrecorded": old["preset"] == "released"}


def from_format_3(old: Contents) -> Contents:
    preset, training = PRESETS.get(old["preset"], RELEASED), old.get("training", {})
    config = {name: getattr(preset, name) for name in ("micro_sets", "threads", "use_gpu")}
    config |= old["config"] | training.get("machine", {}) | {"sample_past_clamp": True}
    if not config["muon_lr"]:  # it had no effect then
        config["weight_decay"] = 0.0
    frozen = {}
    for role in "encoder", "autoencoder":
        weights = {name.partition(".")[2]: x for name, x in old["fitted"].items() if name.startswith(f"{role}.")}
        frozen[role] = {"weights": weights, "layout": None, "digest": None} | old["networks"].get(role, {})
    origin = training.get("origin")
    seen = {"digests": old["learned"], "thumbnails": old["looks"], "incomplete": old["unrecorded"]}
    new = {key: old[key] for key in ("kind", "preset", "weights", "dataset", "data", "tree")}
    new |= {"config": config, "frozen": frozen, "tables": [old["table"]] if old["table"] else []}
    new["seen"] = seen | {"hold_out": "" if origin else config.get("hold_out", "")}
    new["fingerprint"] = old.get("fingerprint") if old["dataset"] != "toy" else None
    if training:
        others = training["others"]
        new["training"] = {
            "state": dict(zip(["adam", "muon"], training["optimizers"], strict=False)),
            "losses": {"loss": training["losses"]},
            "log": list(csv.DictReader(training["log"])),
            "precision": training["precision"] or ("auto" if config["width"] >= 256 else "fp32"),
            "init": ""
            if origin == {}
            else (origin or {}).get("path")
            if preset is not RELEASED
            else None,  # or unknown
            "photos": old["photos"],
            "listed": None if others is None else torch.cat([*old["photos"].values(), *others.values()]),
        }
    return new


def from_format_4(old: Contents) -> Contents:
    """A run on clusters keeps its tree and its photos' classes, which are all that it needs to go on."""
    old["frozen"].get("fitted", {}).pop("centres", None)
    if training := old.get("training"):
        training["precision"] = training["precision"].replace("mixed", "auto")
        training["photos"] = None if old["dataset"] == "toy" else training["photos"]
    return old


UPGRADES = [from_format_1, from_format_2, from_format_3, from_format_4]
