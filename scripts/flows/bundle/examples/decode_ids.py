"""Turn token ids into text, with the tokenizers package alone."""

from tokenizers import Tokenizer

decode = Tokenizer.from_file("tokenizer.json").decode
