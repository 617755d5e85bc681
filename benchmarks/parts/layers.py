"""The convolutions and the experts of real models, for every device."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layer:
    """A convolution with the same options along every axis of space."""

    space: tuple[int, ...]
    channels: int
    outputs: int
    window: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    items: int = 1

    @property
    def padding(self) -> int:
        """Patches have none."""
        return 0 if self.stride == self.window else self.window // 2 * self.dilation

    @property
    def options(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def a_shape(self) -> tuple[int, ...]:
        return self.items, *self.space, self.channels

    @property
    def b_shape(self) -> tuple[int, ...]:
        return *[self.window] * len(self.space), self.channels // self.groups, self.outputs

    @property
    def out_shape(self) -> tuple[int, ...]:
        span = (self.window - 1) * self.dilation + 1
        return (
            self.items,
            *[(x + 2 * self.padding - span) // self.stride + 1 for x in self.space],
            self.outputs,
        )

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.out_shape) * math.prod(self.b_shape[:-1])

    def sums_at(self, a: np.ndarray, b: np.ndarray, place: tuple[int, ...]) -> np.ndarray:
        """One window's, in float64."""
        sums = np.zeros((self.groups, self.outputs // self.groups))
        for tap in np.ndindex(b.shape[:-2]):
            at = [
                p * self.stride + t * self.dilation - self.padding
                for p, t in zip(place[1:], tap, strict=True)
            ]
            if all(0 <= x < size for x, size in zip(at, self.space, strict=True)):
                pixel = a[(place[0], *at)].astype(np.float64).reshape(self.groups, -1)
                sums += np.einsum("gc,cgo->go", pixel, b[tap].astype(np.float64).reshape(-1, *sums.shape))
        return sums.ravel()

    def sample(self) -> list[tuple[int, ...]]:
        """Of the result's places, with the first and the last."""
        outer = self.out_shape[:-1]
        return [np.unravel_index(int(i), outer) for i in np.linspace(0, math.prod(outer) - 1, 12)]


LAYERS = {
    "ResNet-50 stem": Layer((224, 224), 3, 64, 7, 2),
    "ResNet-50 res2 3x3": Layer((56, 56), 64, 64, 3),
    "ResNet-50 res3 3x3, stride 2": Layer((56, 56), 128, 128, 3, 2),
    "ResNet-50 res4 shortcut": Layer((28, 28), 512, 1024, 1, 2),
    "ResNet-50 res5 3x3": Layer((7, 7), 512, 512, 3),
    "ViT-B patches": Layer((224, 224), 3, 768, 16, 16),
    "MobileNetV2 stem": Layer((224, 224), 3, 32, 3, 2),
    "MobileNetV2 depthwise 112": Layer((112, 112), 32, 32, 3, groups=32),
    "MobileNetV2 depthwise, stride 2": Layer((56, 56), 144, 144, 3, 2, groups=144),
    "MobileNetV2 depthwise 14": Layer((14, 14), 576, 576, 3, groups=576),
    "ConvNeXt-T depthwise": Layer((28, 28), 192, 192, 7, groups=192),
    "ResNeXt-50 groups of 4": Layer((56, 56), 128, 128, 3, groups=32),
    "ResNeXt-50 groups of 16": Layer((14, 14), 512, 512, 3, groups=32),
    "Whisper-base first": Layer((3000,), 80, 512, 3),
    "Conformer depthwise": Layer((400,), 512, 512, 31, groups=512),
}
# No rule was fitted to these, so they show how the rules travel. Once one is, write a new set.
HELD_OUT_LAYERS = {
    "VGG-16 first": Layer((224, 224), 3, 64, 3),
    "ResNet-18 layer 3, 4 images": Layer((14, 14), 256, 256, 3, items=4),
    "YOLOv8-s downsampling": Layer((160, 160), 64, 128, 3, 2),
    "U-Net decoder": Layer((128, 128), 96, 48, 3),
    "DeepLabV3 dilated": Layer((33, 33), 320, 256, 3, dilation=6),
    "Swin-T patches": Layer((224, 224), 3, 96, 4, 4),
    "EfficientNet-B0 depthwise 5x5": Layer((28, 28), 240, 240, 5, groups=240),
    "MobileNetV3 depthwise, stride 2": Layer((112, 112), 64, 64, 3, 2, groups=64),
    "MobileNetV1 depthwise 7": Layer((7, 7), 1024, 1024, 3, groups=1024),
    "RegNetY groups of 8": Layer((28, 28), 104, 104, 3, groups=13),
    "3D U-Net": Layer((16, 32, 32), 32, 64, 3),
    "wav2vec 2.0 features": Layer((3199,), 512, 512, 3, 2),
    "HiFi-GAN dilated": Layer((6400,), 128, 128, 7, dilation=3),
    "QuartzNet depthwise": Layer((750,), 256, 256, 39, groups=256),
}


@dataclass(frozen=True)
class Experts:
    matrices: int
    chosen: int  # by each token
    k: int
    n: int

    def index(self, tokens: int, seed: int = 0) -> np.ndarray:
        """Each token picks distinct matrices, and some are three times as popular as others."""
        generator = np.random.default_rng(seed)
        scores = generator.gumbel(size=(tokens, self.matrices)) + np.log(np.linspace(1, 3, self.matrices))
        return np.argsort(scores, axis=1)[:, -self.chosen :].copy()


EXPERTS = {
    "Qwen3-30B up": Experts(128, 8, 2048, 768),
    "OLMoE down": Experts(64, 8, 1024, 2048),
    "Granite 3B up": Experts(40, 8, 1536, 512),
}
