"""Turn a picture into inputs, with transformers."""

from transformers import AutoImageProcessor

FIRST_SIZE = None

processor = AutoImageProcessor.from_pretrained(".")


def read_picture(picture):
    picture = picture.convert("RGB")
    if FIRST_SIZE:
        picture = picture.resize(FIRST_SIZE)
    return dict(processor(images=picture, return_tensors="np"))
