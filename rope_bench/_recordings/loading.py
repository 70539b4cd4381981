"""A live model from the command line: a checkpoint, or an object in the user's own code."""

import importlib
import importlib.util
from typing import Any

import torch

from rope_bench._bindings.loading import user_object, user_traceback
from rope_bench._cases.model_source import config_file
from rope_bench._cases.spelling import axis_value
from rope_bench._devices.choosing import torch_device
from rope_bench._errors import Unavailable, UsageError
from rope_bench._paths import typed_path


def load_model(text: str, dtype: str | None, device: str | None) -> Any:
    if ":" not in text or typed_path(text).exists():
        return _checkpoint(text, dtype, device)
    if dtype or device:
        raise UsageError(f"--dtype and --device are for a checkpoint; {text} is taken as it is")
    found: Any = user_object(*text.rsplit(":", 1))
    if isinstance(found, torch.nn.Module) or not callable(found):
        return found
    try:
        return found()
    except Exception as error:
        raise UsageError(f"{text} raised:\n{user_traceback(error)}") from None


def _checkpoint(text: str, dtype: str | None, device: str | None) -> Any:
    if not importlib.util.find_spec("transformers"):
        raise Unavailable("loading a checkpoint needs transformers: pip install transformers")
    place, as_dtype = torch_device(device), axis_value("dtype", dtype) if dtype else "auto"
    if not (file := config_file(text)).is_file():
        raise UsageError(f"{file}: no such file")
    source = str(file.parent) if typed_path(text).exists() else text
    transformers = importlib.import_module("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        kind = next(filter(None, named), transformers.AutoModel)
        return kind.from_pretrained(source, dtype=as_dtype).to(place)
    except (OSError, ValueError) as error:
        raise UsageError(f"transformers cannot load {text}: {' '.join(str(error).split())}") from None
