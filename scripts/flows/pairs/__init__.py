"""Check two graphs of one model together: an encoder and its decoder, or two towers."""
