"""Lab hosts: run a step on one over ssh, and say what each can run."""
