"""A question and a text to try."""

from flows.bundle.examples.read_text import read_text

text = "The film is slow at first, but its ending makes up for that."
feed = read_text("How is the ending?", text)
