"""What lets a framework's code run without a GPU, and without the rest of the framework."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


class DeviceIsCpu(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs = {**kwargs, "device": "cpu"}
        return function(*args, **kwargs)


@contextlib.contextmanager
def cpu_for_cuda() -> Iterator[None]:
    """Tensors for "cuda" are made on the CPU, streams and events do nothing, and nothing is compiled."""
    stream = mock.MagicMock()
    with (
        DeviceIsCpu(),
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(torch.Tensor, "record_stream"),
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: "cpu",
            current_stream=lambda *_: stream,
            Stream=type("Stream", (), {"__new__": lambda *_, **__: stream}),
            stream=lambda _: contextlib.nullcontext(),
            is_current_stream_capturing=lambda: False,
            get_device_properties=lambda *_, **__: mock.Mock(multi_processor_count=132),
        ),
    ):
        yield


class _PartOfPackage(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: str, real: set[str], values: dict[str, object]) -> None:
        self.package, self.real, self.values = package, real, values
        self.root = Path(importlib.util.find_spec(package).origin).parents[1]

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != self.package or name.removeprefix(f"{self.package}.") in self.real:
            return None
        spec = importlib.machinery.ModuleSpec(name, self)
        spec.submodule_search_locations = [str(self.root.joinpath(*name.split(".")))]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        def attribute(name: str) -> object:
            inner = f"{module.__name__}.{name}"
            if name.startswith("__") or inner.removeprefix(f"{self.package}.") in self.real:
                raise AttributeError(name)
            if name in self.values:
                return self.values[name]
            is_module = (path := self.root.joinpath(*inner.split("."))).is_dir() or path.with_suffix(
                ".py"
            ).exists()
            return importlib.import_module(inner) if is_module else mock.MagicMock(name=inner)

        module.__getattr__ = attribute


def import_only(package: str, real: set[str], **values: object) -> None:
    """Of a package, only the `real` modules load. The others give `values` by name, or mocks."""
    sys.meta_path.insert(0, _PartOfPackage(package, real, values))
