"""Runs a model's convolutions in the channels-last layout, which is faster on a CPU, or raises LayoutError."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _collect_functions(*groups: str) -> frozenset[Callable]:
    """Return the functions and tensor methods that have one of the space-separated names."""
    names = " ".join(groups).split()
    functions = [vars(owner)[name] for owner in (torch, functional) for name in names if name in vars(owner)]
    return frozenset(functions + [getattr(Tensor, name) for name in names if hasattr(Tensor, name)])


_METADATA = _collect_functions("size dim ndimension numel __len__ is_floating_point") | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")
}
# Their values do not depend on the layout. They return new tensors or their first argument, and never a view.
_LAYOUT_INDEPENDENT = _collect_functions(
    "conv2d conv_transpose2d max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d interpolate pad",
    "relu relu_ relu6 leaky_relu prelu elu selu gelu silu mish softplus sigmoid tanh hardtanh hardswish hardsigmoid",
    "batch_norm group_norm instance_norm layer_norm local_response_norm dropout2d cat concat clone float",
    "add add_ sub sub_ mul mul_ div div_ neg abs pow square sqrt exp clamp maximum minimum",
    "__rsub__ __rtruediv__ __pow__",
)
# These get a contiguous copy, which is the tensor that they would get without this mode.
_COPIED = _collect_functions(
    "flatten reshape view contiguous squeeze unsqueeze permute transpose chunk split __getitem__ expand_as",
    "dropout mean sum amax softmax log_softmax",
)


class LayoutError(RuntimeError):
    """The forward pass might depend on the memory layout, so it must be repeated in the default layout."""


class ChannelsLast(TorchFunctionMode):
    """Tracks each tensor whose layout it has changed, and lets only whitelisted functions receive one.

    Attributes:
        is_used: whether a convolution has run channels-last.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_used = False
        self._tracked: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._copies: list[tuple[Tensor, Tensor, Any]] = []  # Source, copy and the copy's grad_fn.
        self._has_gradients = self._has_failed = False

    def run_forward(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Compute `model(inputs)`.

        Args:
            model: any module. Its parameters keep their layout.
            inputs: one batch.

        Returns:
            The outputs of the default layout, up to rounding.

        Raises:
            RuntimeError: if that equality is not guaranteed. The model's buffers may have changed by then.
        """
        self._has_gradients, self._has_failed, self._copies = torch.is_grad_enabled(), False, []
        # Activation checkpointing hooks the saved tensors, and recomputes them outside this mode.
        with torch.autograd.graph.disable_saved_tensors_hooks("saved tensors cannot be hooked here"), self:
            outputs = model(inputs)
            if id(outputs) in self._tracked:
                outputs = outputs.contiguous()
        self._verify_copies()
        if self._has_failed:
            self._reject("the model caught a LayoutError")
        return outputs

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return func(*args, **kwargs)
        tensors = _list_tensors((*args, *kwargs.values()))
        untracked = [tensor for tensor in tensors if id(tensor) not in self._tracked]
        has_tracked = len(untracked) < len(tensors)
        # Gradients are off inside a custom autograd.Function, whose backward pass this mode does not see.
        is_visible = torch.is_grad_enabled() == self._has_gradients
        if not has_tracked:
            # TorchScript and C++ extensions bypass this mode, and may return its layout.
            if self.is_used and not all(_has_default_order(tensor) for tensor in tensors if tensor.ndim == 4):
                self._reject("a tensor of unknown origin has a non-default layout")
            if func is Tensor.register_hook and any(args[0] is copy for _, copy, _ in self._copies):
                self._reject("a hook on a copy would miss gradients of its source")
            is_convolution = func is functional.conv2d and len(args) > 1 and args[0].ndim == 4
            if not (is_convolution and is_visible and all(map(_has_default_order, tensors))):
                return func(*args, **kwargs)
        elif not is_visible or "out" in kwargs:
            self._reject(f"{func} is called with `out` or in another gradient mode")
        elif func is functional.dropout and not kwargs["training"]:
            return func(*args, **kwargs)  # It returns its argument.
        elif func in _COPIED:
            return self._call_with_copies(func, args, kwargs)
        elif func not in _LAYOUT_INDEPENDENT or "memory_format" in kwargs:
            self._reject(f"{func} may depend on the layout")
        elif not all(map(_has_default_order, untracked)):
            self._reject(f"{func} would not return a contiguous tensor in the default layout")
        if self._copies and any(source is tensor for source, _, _ in self._copies for tensor in tensors):
            self._verify_copies()
        if untracked and self._has_gradients:
            args, kwargs = _map_arguments(self._isolate_gradient, args, kwargs)
        return self._call_channels_last(func, args, kwargs)

    def _call_channels_last(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        # After `_isolate_gradient`, whose view would reset the stride of a single channel.
        if func is functional.conv2d and len(args) > 1:
            args, self.is_used = (args[0], args[1].to(memory_format=torch.channels_last), *args[2:]), True
        result = func(*args, **kwargs)
        for tensor in _list_tensors([result]):
            if self._copies and any(tensor is source for source, _, _ in self._copies):
                self._reject(f"{func} modifies a tensor after it was copied")
            if args and tensor is args[0] and id(tensor) not in self._tracked:
                self._reject(f"{func} modifies a tensor that is not channels-last")
            self._tracked[id(tensor)] = tensor
        return result

    def _call_with_copies(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        copies = []

        def copy_if_tracked(tensor: Tensor) -> Tensor:
            if id(tensor) not in self._tracked:
                return tensor
            copy = tensor.clone(memory_format=torch.contiguous_format)
            copies.append((tensor, copy, copy.grad_fn))
            return copy

        args, kwargs = _map_arguments(copy_if_tracked, args, kwargs)
        result = func(*args, **kwargs)
        # Only a result that is a view of the copy would have shared memory with the source.
        addresses = {tensor.untyped_storage().data_ptr() for tensor in _list_tensors([result])}
        self._copies += [entry for entry in copies if entry[1].untyped_storage().data_ptr() in addresses]
        if kwargs.get("inplace"):
            self._reject(f"{func} modifies a copy")
        return result

    def _isolate_gradient(self, tensor: Tensor) -> Tensor:
        """Keep channels-last gradients from reaching hooks and custom backward functions of an untracked tensor."""
        if tensor.requires_grad and tensor.ndim > 2 and id(tensor) not in self._tracked:
            return tensor.flatten().view_as(tensor)  # Its backward pass flattens the gradient, which reorders it.
        return tensor

    def _verify_copies(self) -> None:
        for source, copy, grad_fn in self._copies:
            if copy.grad_fn is not grad_fn or not torch.equal(source, copy):
                self._reject("the model writes through a view")

    def _reject(self, reason: str) -> NoReturn:
        self._has_failed = True
        raise LayoutError(reason)


def supports_channels_last(model: nn.Module, example: Tensor) -> bool:
    """Try the model channels-last in both modes, so that a model that always fails is not run twice for each call.

    Args:
        model: the module. The trial may change its buffers and its mode.
        example: a batch that the module accepts.

    Returns:
        True if both forward passes succeed and the model has a convolution.
    """
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        return False  # ChannelsLast does not see its calls.
    mode = ChannelsLast()
    try:
        for training in (True, False):
            with torch.set_grad_enabled(training):
                mode.run_forward(model.train(training), example.clone())
    except Exception:
        return False
    return mode.is_used


def _has_default_order(tensor: Tensor) -> bool:
    """Return True if the strides do not increase, apart from those of broadcast dimensions."""
    strides = [stride for stride in tensor.stride() if stride]
    return strides == sorted(strides, reverse=True)


def _list_tensors(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _list_tensors(value)
    return tensors


def _map_arguments(function: Callable[[Tensor], Tensor], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict]:
    return _map_tensors(function, args), dict(zip(kwargs, _map_tensors(function, kwargs.values()), strict=True))


def _map_tensors(function: Callable[[Tensor], Tensor], values: Iterable[Any]) -> list[Any]:
    mapped = list(values)
    for index, value in enumerate(mapped):
        if isinstance(value, Tensor):
            mapped[index] = function(value)
        elif type(value) in (list, tuple) and _list_tensors(value):
            mapped[index] = type(value)(_map_tensors(function, value))
    return mapped
