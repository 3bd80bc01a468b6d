"""Guesses the inputs of any transformers model. The first guess that the eager model takes wins."""

import inspect
import math
from contextlib import suppress

import torch

from tests.helpers.small_configs import FIRST_SPECIAL_ID

ROWS, LENGTH, PADS, FRAMES = 2, 24, 5, 48
_IMAGE_STARTS_AT = PADS + 2


def _setting(config, *names, default=None):
    """From the configuration of the tower that is not the text's, or else from the model's."""
    towers = ("vision_config", "audio_config", "encoder_config", "encoder", "backbone_config")
    for part in (*(getattr(config, tower, None) for tower in towers), config):
        for name in names:
            with suppress(AttributeError, RuntimeError):
                if (value := getattr(part, name)) is not None:
                    return value
    return default


def _pair(size):
    return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)


def _images(config, names):
    size = _pair(_setting(config, "image_size", default=64))
    size = size if math.prod(size) <= 384 * 384 else (64, 64)
    channels = _setting(config, "num_channels", default=3)
    patch = _pair(_setting(config, "patch_size", default=16))[0]
    if grid := next((name for name in ("image_grid_thw", "grid_thw") if name in names), None):
        values, grids = 3 * patch * patch, torch.tensor([[1, 4, 4]] * ROWS)
        for frames in (_setting(config, "temporal_patch_size", default=1), 1):
            pixels = torch.randn(ROWS * 16, frames * values)
            yield {"pixel_values": pixels, grid: grids}
        yield {"pixel_values": torch.randn(ROWS * 16, 3, patch, patch), grid: grids}
        return
    if "image_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(ROWS, -1, -1)
        yield {"pixel_values": torch.rand(ROWS, 36, 3 * patch**2), "image_position_ids": places}
    if "spatial_shapes" in names:
        yield {
            "pixel_values": torch.randn(ROWS, 20, 3 * patch**2),
            "pixel_attention_mask": (torch.arange(20) < 16).long().expand(ROWS, -1),
            "spatial_shapes": torch.tensor([[4, 4]] * ROWS),
        }
    for frames in ((), (1,), (_setting(config, "num_frames", default=2),)):
        pixels = {"pixel_values": torch.randn(ROWS, *frames, channels, *size)}
        if "aspect_ratio_ids" in names:
            tiles = _setting(config, "max_num_tiles")
            pixels = {
                "pixel_values": torch.randn(ROWS, 1, tiles, channels, *size),
                "aspect_ratio_ids": torch.ones(ROWS, 1, dtype=torch.int64),
                "aspect_ratio_mask": (torch.arange(tiles) < 1).long().expand(ROWS, 1, -1),
            }
        yield pixels
        if "image_sizes" in names:
            yield pixels | {"image_sizes": torch.tensor([size] * ROWS)}


def _sounds(config, names):
    if "input_values" in names:
        yield {"input_values": torch.randn(ROWS, 4000)}
        yield {"input_values": torch.randn(ROWS, 1, 4000)}
    bins = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim"
    bins = _setting(config, *bins, default=80)
    name = "input_features" if "input_features" in names else "input_values"
    masks = names & {"input_features_mask", "feature_attention_mask"}
    masks = dict.fromkeys(masks, torch.ones(ROWS, FRAMES, dtype=torch.int64))
    yield {name: torch.randn(ROWS, bins, FRAMES)} | masks
    yield {name: torch.randn(ROWS, FRAMES, bins)} | masks


def _text(names, placeholder=None, count=0):
    ids = torch.randint(5, min(FIRST_SPECIAL_ID, 30), (ROWS, LENGTH + count))
    if not count:
        return {"input_ids": ids}
    ids[:, _IMAGE_STARTS_AT : _IMAGE_STARTS_AT + count] = placeholder
    marks = names & {"mm_token_type_ids", "token_type_ids"}
    return {"input_ids": ids} | dict.fromkeys(marks, (ids == placeholder).long())


def guesses(model, is_text_only):
    config, names = model.config, set(inspect.signature(model.forward).parameters)
    decoder = {}
    if "decoder_input_ids" in names:
        decoder = {"decoder_input_ids": torch.randint(5, 30, (ROWS, 11))}
    media = []
    if "pixel_values" in names and not is_text_only:
        media += [("image", inputs) for inputs in _images(config, names)]
    if names & {"input_values", "input_features"} and not is_text_only:
        media += [("audio", inputs) for inputs in _sounds(config, names)]
    for medium, inputs in media:
        placeholder = _setting(config, f"{medium}_token_id", f"{medium}_token_index")
        if "input_ids" not in names:
            yield inputs | decoder
        elif placeholder is None:
            yield _text(names) | inputs | decoder
        else:
            for count in (4, 16, 1, 17, 12, 6, 3, 9, 64, 36, 40):
                yield _text(names, placeholder, count) | inputs | decoder
    if "input_ids" in names and (is_text_only or not media):
        yield _text(names) | decoder


def padded(inputs, left):
    """The first row ends in pads, or with `left` starts with them."""
    main = next(iter(inputs.values()))
    length = FRAMES if FRAMES in main.shape[1:] else main.shape[-1]
    mask = torch.ones(ROWS, length, dtype=torch.int64)
    pads = PADS if mask.shape[1] < 1000 else 1000
    mask[0, slice(pads) if left else slice(-pads, None)] = 0
    return inputs | {"attention_mask": mask}
