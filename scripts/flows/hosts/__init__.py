"""Lab hosts: what each step needs there, and what a host can do."""
