"""A picture keeps its proportions, and is scaled as little as fits one side to a size."""

SIZE = (384, 384)
STEP = 1


def size_for(picture):
    scales = SIZE[1] / picture.height, SIZE[0] / picture.width
    scale = min(scales, key=lambda factor: abs(1 - factor))
    return tuple(round(scale * side / STEP) * STEP for side in picture.size)
