"""Round weights so that their errors cancel, whatever format will store them."""
