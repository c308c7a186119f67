"""The bundle's own picture."""

from PIL import Image

from flows.bundle.examples.read_picture import read_picture

picture = Image.open("sample.png")
feed = read_picture(picture)
