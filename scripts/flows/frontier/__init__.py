"""Turn a private request trace into exact, prompt-free workloads for the Frontier simulator."""

BLOCK_TOKENS = 16
LEVELS = {"low1": "low", "high1": "high"}  # by role; a role's place here is its probe index
ROLES = tuple(LEVELS)
