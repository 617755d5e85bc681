"""The layer in place of `nn.Conv1d`, `nn.Conv2d` and `nn.Conv3d`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from numgemm.calls.call import Call
from numgemm.core.dtypes import BY_NAME, NIBBLES
from numgemm.ops import conv as conv_op
from numgemm.torch import windows
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.layer import Layer, autocast, is_unseen, operands_of, weight_property, zeros_for
from numgemm.torch.options import Options

SOURCE_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WIDEST_TYPICAL_RESULT = 67


class Convolution(Layer, kind="convolution"):
    """PyTorch's convolution in the input's type, with frozen filters."""

    weight = weight_property("weight")
    _is_channels_last: bool  # as the original's weight would be, which gives the result its memory format

    @classmethod
    def arrangements(cls, source: Any) -> dict[str, Arrangement]:
        return {"weight": Arrangement(tuple(source.weight.shape), "filters")}

    @classmethod
    def options_for(cls, options: Options) -> Options:
        """Filters are few and each is used often, so 4 bits would lose accuracy and save little."""
        if options.weights is None or BY_NAME[options.weights] not in NIBBLES:
            return options
        return Options("int8", options.activations, None)

    def _take_weights(self, source: Any, *arguments: Any) -> None:
        super()._take_weights(source, *arguments)
        self._is_channels_last = windows.is_channels_last(source.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        weight = self._weights["weight"]
        like = torch.empty((2,) * len(weight.arrangement.shape), device=weight.pieces[0].device)
        self._is_channels_last = windows.is_channels_last(
            fn(like.movedim(-1, 1) if self._is_channels_last else like)
        )
        return super()._apply(fn, recurse)

    def typical_calls(self: Any) -> Iterator[Call]:
        """Of small and large inputs, channels-first and channels-last."""
        weight, bias = self._weights["weight"], self._parameters["bias"]
        packed, window = weight.pieces[0], weight.arrangement.shape[2:]
        sliding = window, self.stride, self._zeros_around(window), self.dilation
        options = conv_op.options(**windows.conv_options(*sliding, self.groups))
        filters = windows.filters_of(packed.contents.current(), self.groups)
        for count in (1, 3, _WIDEST_TYPICAL_RESULT):
            counts = (*[min(count, 3)] * (len(window) - 1), count)
            steps = zip(
                counts, window, *[windows.per_axis(x, len(window)) for x in sliding[1::2]], strict=True
            )
            sizes = [(n - 1) * step + (taps - 1) * gap + 1 for n, taps, step, gap in steps]
            first, last = (
                zeros_for(packed, 1, self.in_channels, *sizes),
                zeros_for(packed, 1, *sizes, self.in_channels),
            )
            for x in (first, last.movedim(-1, 1)):
                y = windows.new_result(x, self.out_channels, *sliding, self._is_channels_last)
                terms = bias, *[None] * 6, (), None, None, weight.activations
                yield conv_op.gather(y.movedim(1, -1), x.movedim(1, -1), filters, *terms, options)

    def forward(self: Any, input: Tensor) -> Tensor:
        window, bias = self._operands["shape"][2:], self._parameters["bias"]
        if isinstance(input, Tensor) and input.dim() == len(window) + 1:
            return Convolution.forward(self, input.unsqueeze(0)).squeeze(0)
        if self.padding_mode != "zeros":
            input = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        sliding = (
            window,
            self.stride,
            self._zeros_around(window),
            self.dilation,
            self.groups,
            self._is_channels_last,
        )
        handles, form, activations = operands_of(self)
        if not is_dynamo_compiling() and is_unseen(input, packed := self._weights["weight"].pieces[0]):
            try:
                return windows.convolve(input, packed.contents.current(), bias, activations, *sliding)
            except (TypeError, ValueError, RuntimeError):
                pass  # the operator serves gradients, or says what is wrong
        return torch.ops.numgemm.conv(autocast(input), handles, form, bias, activations, *sliding)

    def _zeros_around(self: Any, window: tuple[int, ...]) -> list[int]:
        """Before and after each axis in turn."""
        if self.padding_mode != "zeros" or self.padding == "valid":
            return [0, 0] * len(window)
        if self.padding == "same":
            totals = [
                (taps - 1) * step
                for taps, step in zip(window, windows.per_axis(self.dilation, len(window)), strict=True)
            ]
            return [side for total in totals for side in (total // 2, total - total // 2)]
        return [side for size in windows.per_axis(self.padding, len(window)) for side in (size, size)]
