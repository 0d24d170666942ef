"""The shapes of the parameters that the speed benchmark steps."""

Shapes = list[tuple[int, ...]]


def gpt2(layers: int = 12, width: int = 768, vocabulary: int = 50257) -> Shapes:
    matrices = [
        (width, 3 * width),
        (width, width),
        (width, 4 * width),
        (4 * width, width),
    ]
    layer = [*matrices, *(shape[1:] for shape in matrices), *[(width,)] * 4]
    return [(vocabulary, width), (1024, width), *layer * layers, (width,), (width,)]


def resnet50() -> Shapes:
    """In Flax's layout, (height, width, in, out)."""
    kernels, channels = [(7, 7, 3, 64)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        kernels.append((1, 1, channels, 4 * width))
        for _ in range(blocks):
            kernels += [
                (1, 1, channels, width),
                (3, 3, width, width),
                (1, 1, width, 4 * width),
            ]
            channels = 4 * width
    return [
        *kernels,
        *(k[3:] for k in kernels for _ in range(2)),
        (2048, 1000),
        (1000,),
    ]


def small_leaves(count: int) -> Shapes:
    return [[(32, 32), (32,), (16, 48), (48,)][i % 4] for i in range(count)]


LARGE: dict[str, Shapes] = {
    "one leaf": [(2**25,)],
    "GPT-2 small": gpt2(),
    "stacked layers": [(8192, 768), *((6, *s) for s in gpt2(1)[2:-2])],
    "ResNet-50": resnet50(),
    # The layout of PyTorch and Equinox, (out, in, height, width).
    "ResNet-50, OIHW": [s[::-1] for s in resnet50()],
    "odd shapes": [(300_007, 72), (8, 1237, 611), (1409, 5, 173), (999_983,)] * 2,
    # No code was tuned on this one: grouped attention, gated MLPs, patches, adapters.
    "untuned": [
        (49_152, 320),
        (14, 14, 3, 960),
        *[(960, 15, 64), (960, 2, 5, 64), (2, 960, 2560), (2560, 960)] * 3,
        *[(960, 24), (24, 2560), (197, 197), (960,), (15,)] * 3,
    ],
}
SMALL: dict[str, Shapes] = {
    "small MLP": [(784, 256), (256,), (256, 128), (128,), (128, 10), (10,)],
    "1,000 leaves": small_leaves(1000),
}
