"""Every picture is brought to one size."""

SIZE = (224, 224)


def size_for(picture):
    return SIZE
