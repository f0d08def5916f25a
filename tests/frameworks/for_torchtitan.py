"""Import this before torchtitan, whose pinned release is written for PyTorch 2.15. It fills the gaps."""

import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch._library import infer_schema, opaque_object

opaque_object.CustomClassBase = opaque_object.OpaqueBase
if importlib.util.find_spec("torch.cuda._graph_annotations") is None:  # for its trainer's profiles
    sys.modules["torch.cuda._graph_annotations"] = mock.Mock()
compile, keywords = torch.compile, inspect.signature(torch.compile).parameters
register = opaque_object.register_opaque_type


def compile_with_known_keywords(*args: object, **options: object) -> object:
    return compile(*args, **{name: value for name, value in options.items() if name in keywords})


def register_as_result_too(kind: type, **options: object) -> None:
    register(kind, **options)
    infer_schema.SUPPORTED_RETURN_TYPES[kind] = opaque_object.get_opaque_type_name(kind)


with mock.patch.object(torch, "compile", compile_with_known_keywords):
    importlib.import_module("torchtitan.models.common")
with mock.patch.object(opaque_object, "register_opaque_type", register_as_result_too):
    deepep, hybridep = (
        importlib.import_module(f"torchtitan.distributed.deepep.{name}") for name in ("deepep", "hybridep")
    )

# The package of transforms imports more that is missing, so only the one that the tests use is loaded.
sys.modules["torchtitan.config.transform"] = package = ModuleType("torchtitan.config.transform")
package.__path__ = [str(Path(sys.modules["torchtitan"].__file__).parent / "config/transform")]
Transform = importlib.import_module("torchtitan.config.transform.token_dispatcher").TokenDispatcherTransform
