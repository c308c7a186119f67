"""A picture keeps its proportions, and its shorter side gets a given length."""

SHORT_SIDE = 224
LONGEST_SIDE = None
STEP = 1


def size_for(picture):
    short, long = sorted(picture.size)
    side = min(SHORT_SIDE, LONGEST_SIDE * short / long) if LONGEST_SIDE else SHORT_SIDE
    sides = round(side) // STEP * STEP, int(side * long / short) // STEP * STEP
    return sides if picture.width <= picture.height else sides[::-1]
